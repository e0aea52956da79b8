"""An endless loader of made-up examples, which draws from the same stream as dropout, cut into epochs."""

import sys
from itertools import islice  # noqa: F401 (the line that was pasted over uses it)

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from stepkeeper import Run


class Sums(IterableDataset):
    def __iter__(self):
        while True:
            terms = torch.rand(6)
            yield terms, terms.sum(0, keepdim=True)


torch.manual_seed(20)
loader = DataLoader(Sums(), batch_size=4)
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 1))
optimizer = torch.optim.RMSprop(model.parameters(), lr=0.01)

with Run(sys.argv[1], {"model": model, "optimizer": optimizer}) as run:
    for _ in run.epochs(3):
        for x, y in run.batches(loader, limit=4):  # pasted over: for x, y in islice(run.batches(loader), 4):
            optimizer.zero_grad()
            nn.functional.l1_loss(model(x), y).backward()
            optimizer.step()

result = [p.tolist() for p in model.parameters()]
