"""ReduceLROnPlateau, stepped below the batch loop with the loss of the epoch's last batch."""

import sys

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, TensorDataset

from stepkeeper import Run

torch.manual_seed(24)
loader = DataLoader(TensorDataset(torch.randn(32, 8), torch.randint(3, (32,))), batch_size=8, shuffle=True)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 3))
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
scheduler = ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.3)

with Run(sys.argv[1], {"model": model, "optimizer": optimizer, "scheduler": scheduler}) as run:
    for epoch in run.epochs(3):
        for x, y in run.batches(loader):
            optimizer.zero_grad()
            loss = criterion(model(x), y)
            loss.backward()
            optimizer.step()
        scheduler.step(loss.item())
        print(f"epoch {epoch + 1}: loss {loss.item():.4f}")

result = [[p.tolist() for p in model.parameters()], optimizer.param_groups[0]["lr"], scheduler.best]
