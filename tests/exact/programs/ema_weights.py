"""A denoiser with an exponential moving average of its weights, kept in a copy of the model."""

import copy
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

from stepkeeper import Run


@torch.no_grad()
def update_ema(ema, model, decay):
    for average, current in zip(ema.parameters(), model.parameters(), strict=True):
        average.lerp_(current, 1 - decay)


torch.manual_seed(16)
loader = DataLoader(torch.randn(32, 4), batch_size=8, shuffle=True)
model = nn.Sequential(nn.Linear(5, 24), nn.SiLU(), nn.Linear(24, 4))
ema = copy.deepcopy(model).requires_grad_(False).eval()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

with Run(sys.argv[1], {"model": model, "ema": ema, "optimizer": optimizer}) as run:
    for _ in run.epochs(3):
        for clean in run.batches(loader):
            t, noise = torch.rand(len(clean), 1), torch.randn_like(clean)
            noisy = (1 - t).sqrt() * clean + t.sqrt() * noise
            loss = nn.functional.mse_loss(model(torch.cat([noisy, t], 1)), noise)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            update_ema(ema, model, min(0.99, (1 + run.step) / (4 + run.step)))

result = [p.tolist() for net in (model, ema) for p in net.parameters()]
