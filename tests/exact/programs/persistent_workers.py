"""Persistent workers that mask their examples at random, behind a loader with a generator of its own."""

import random
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from stepkeeper import Run


class MaskedSignals(Dataset):
    def __init__(self, signals):
        self.signals = signals

    def __len__(self):
        return len(self.signals)

    def __getitem__(self, index):
        signal = self.signals[index] * random.uniform(0.8, 1.2)
        return signal * (torch.rand(signal.shape) > 0.3), signal


def main():
    random.seed(19)
    torch.manual_seed(19)
    loader = DataLoader(
        MaskedSignals(torch.randn(12, 10)),
        batch_size=4,
        shuffle=True,
        num_workers=2,
        persistent_workers=True,
        generator=torch.Generator().manual_seed(19),
    )
    model = nn.Sequential(nn.Linear(10, 8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with Run(sys.argv[1], {"model": model, "optimizer": optimizer}) as run:
        for _ in run.epochs(3):
            for masked, signal in run.batches(loader):
                optimizer.zero_grad()
                nn.functional.mse_loss(model(masked), signal).backward()
                optimizer.step()
    return [p.tolist() for p in model.parameters()]


if __name__ == "__main__":
    result = main()
