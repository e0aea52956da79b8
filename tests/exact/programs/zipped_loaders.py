"""Semi-supervised training on two shuffling loaders that are zipped together."""

# ruff: noqa: B905
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from stepkeeper import Run

torch.manual_seed(26)
labeled = DataLoader(TensorDataset(torch.randn(16, 8), torch.randint(3, (16,))), batch_size=4, shuffle=True)
extra = DataLoader(torch.randn(32, 8), batch_size=8, shuffle=True)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, nesterov=True)

with Run(sys.argv[1], {"model": model, "optimizer": optimizer}) as run:
    for epoch in run.epochs(3):
        pairs = run.batches(zip(labeled, extra))  # pasted over: pairs = zip(run.batches(labeled), extra)
        for (x, y), u in pairs:
            with torch.no_grad():
                guess = model(u).argmax(1)
            consistency = F.cross_entropy(model(u + 0.2 * torch.randn_like(u)), guess)
            loss = F.cross_entropy(model(x), y) + 0.3 * (epoch + 1) * consistency
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

result = [p.tolist() for p in model.parameters()]
