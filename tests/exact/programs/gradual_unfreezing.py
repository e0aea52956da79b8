"""Fine-tuning that unfreezes one more layer at the top of each epoch, and gives it a parameter group."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from stepkeeper import Run

torch.manual_seed(15)
loader = DataLoader(TensorDataset(torch.randn(32, 6), torch.randint(3, (32,))), batch_size=8, shuffle=True)
backbone = nn.Sequential(*[nn.Sequential(nn.Linear(n, 10), nn.Tanh(), nn.Dropout(0.2)) for n in (6, 10)])
head = nn.Linear(10, 3)
model = nn.Sequential(backbone, head)
backbone.requires_grad_(False)
backbone.eval()
optimizer = torch.optim.Adam(head.parameters(), lr=0.02)

with Run(sys.argv[1], {"model": model, "optimizer": optimizer}) as run:
    for epoch in run.epochs(3):
        if epoch > 0:
            block = backbone[-epoch]
            block.requires_grad_(True)
            block.train()
            optimizer.add_param_group({"params": block.parameters(), "lr": 0.02 / 2**epoch})
        for x, y in run.batches(loader):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()

result = [[p.tolist() for p in model.parameters()], [group["lr"] for group in optimizer.param_groups]]
