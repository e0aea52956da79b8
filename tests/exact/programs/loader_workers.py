"""A DataLoader with two workers, which augment with the random numbers of Python, numpy and torch."""

import random
import sys

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from stepkeeper import Run


class Images(Dataset):
    def __init__(self, count):
        self.images, self.labels = torch.randn(count, 6, 6), torch.randint(3, (count,))

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        top, left = np.random.randint(3, size=2)
        image = self.images[index, top : top + 4, left : left + 4]
        if random.random() < 0.5:
            image = image.flip(1)
        return image + 0.1 * torch.randn(4, 4), self.labels[index]


def main():
    random.seed(18)
    np.random.seed(18)
    torch.manual_seed(18)
    loader = DataLoader(Images(16), batch_size=4, shuffle=True, num_workers=2)
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 12), nn.ReLU(), nn.Dropout(0.2), nn.Linear(12, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    with Run(sys.argv[1], {"model": model, "optimizer": optimizer}) as run:
        for _ in run.epochs(3):
            for images, labels in run.batches(loader):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images), labels).backward()
                optimizer.step()
    return [p.tolist() for p in model.parameters()]


if __name__ == "__main__":
    result = main()
