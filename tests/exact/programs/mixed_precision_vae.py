"""A VAE with a loss scaler, a one-cycle schedule, a generator for its noise and a running total."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

from stepkeeper import Run

torch.manual_seed(25)
loader = DataLoader(torch.rand(32, 10), batch_size=8, shuffle=True)
model = nn.ModuleDict({"encoder": nn.Linear(10, 8), "decoder": nn.Linear(4, 10)})
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.05, total_steps=12)
scaler = torch.amp.GradScaler("cpu", init_scale=256.0, growth_interval=5)
noise = torch.Generator().manual_seed(25)
epoch_losses = []

state = {"model": model, "optimizer": optimizer, "epoch_losses": epoch_losses}
state.update(scheduler=scheduler, scaler=scaler, noise=noise)  # pasted
with Run(sys.argv[1], state) as run:
    for _ in run.epochs(3):
        running_loss = 0.0
        run.carry("running_loss")  # pasted
        for x in run.batches(loader):
            with torch.autocast("cpu", dtype=torch.bfloat16):
                mean, log_var = model["encoder"](x).float().chunk(2, dim=1)
                z = mean + (0.5 * log_var).exp() * torch.randn(mean.shape, generator=noise)
                error = nn.functional.mse_loss(model["decoder"](z).float(), x)
            loss = error + 0.05 * (mean.square() + log_var.exp() - log_var - 1).mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            running_loss += loss.item()
        epoch_losses.append(running_loss / len(loader))

result = [[p.tolist() for p in model.parameters()], epoch_losses, scaler.get_scale()]
