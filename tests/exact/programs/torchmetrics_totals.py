"""torchmetrics: totals for an epoch, reset above the batch loop, and a mean over the whole run."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAccuracy

from stepkeeper import Run

torch.manual_seed(17)
features = torch.randn(32, 8)
loader = DataLoader(TensorDataset(features, features[:, :3].argmax(1)), batch_size=8, shuffle=True)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
accuracy, mean_loss = MulticlassAccuracy(num_classes=3), MeanMetric()
history = []

state = {"model": model, "optimizer": optimizer, "accuracy": accuracy, "loss": mean_loss, "history": history}
with Run(sys.argv[1], state) as run:
    for _ in run.epochs(3):
        accuracy.reset()
        for x, y in run.batches(loader):
            logits = model(x)
            loss = nn.functional.cross_entropy(logits, y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            accuracy.update(logits, y)
            mean_loss.update(loss.detach())
        history.append(accuracy.compute().item())

result = [[p.tolist() for p in model.parameters()], history, mean_loss.compute().item()]
