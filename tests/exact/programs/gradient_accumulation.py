"""Gradients accumulated over three steps, so that some wait for their update across the end of an epoch."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from stepkeeper import Run

ACCUMULATE = 3
torch.manual_seed(14)
loader = DataLoader(TensorDataset(torch.randn(16, 8), torch.randint(3, (16,))), batch_size=4, shuffle=True)
model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.2), nn.Linear(16, 3))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=4)

with Run(sys.argv[1], {"model": model, "optimizer": optimizer, "scheduler": scheduler}) as run:
    for _ in run.epochs(3):
        for x, y in run.batches(loader):
            loss = nn.functional.cross_entropy(model(x), y) / ACCUMULATE
            loss.backward()
            if (run.step + 1) % ACCUMULATE == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()

result = [p.tolist() for p in model.parameters()]
