"""A loader class of the user's own, which counts its passes and seeds each shuffle with that count."""

import random
import sys

import torch
from torch import nn

from stepkeeper import Run


class Batcher:
    def __init__(self, x, y, batch_size, seed):
        self.x, self.y, self.batch_size, self.seed = x, y, batch_size, seed
        self.passes = 0

    def __len__(self):
        return len(self.x) // self.batch_size

    def __iter__(self):
        self.passes += 1
        order = list(range(len(self.x)))
        random.Random(self.seed + self.passes).shuffle(order)
        for start in range(0, len(order), self.batch_size):
            rows = order[start : start + self.batch_size]
            yield self.x[rows], self.y[rows]


torch.manual_seed(22)
loader = Batcher(torch.randn(32, 8), torch.randint(3, (32,)), batch_size=8, seed=22)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

with Run(sys.argv[1], {"model": model, "optimizer": optimizer}) as run:
    for _ in run.epochs(3):
        for x, y in run.batches(loader):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()

result = [p.tolist() for p in model.parameters()]
