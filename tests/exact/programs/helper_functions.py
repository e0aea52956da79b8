"""Helper functions called for each epoch, with enumerate for logging and a scheduler stepped per epoch."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from stepkeeper import Run


def train(model, loader, optimizer, epoch, run):
    model.train()
    batches = run.batches(loader)
    for i, (x, y) in enumerate(batches, run.batch):  # pasted over: for i, (x, y) in enumerate(batches):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        if i % 2 == 0:
            print(f"epoch {epoch} [{i}/{len(loader)}] loss {loss.item():.4f}")


def test(model, loader):
    model.eval()
    correct = 0
    with torch.no_grad():
        for images, labels in loader:
            correct += (model(images).argmax(1) == labels).sum().item()
    print(f"accuracy {correct / len(loader.dataset):.2f}")


def main():
    torch.manual_seed(1)
    images, labels = torch.randn(48, 1, 6, 6), torch.randint(3, (48,))
    train_loader = DataLoader(TensorDataset(images[:32], labels[:32]), batch_size=8, shuffle=True)
    test_loader = DataLoader(TensorDataset(images[32:], labels[32:]), batch_size=8)
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Dropout(0.25), nn.Flatten(), nn.Linear(64, 3))
    optimizer = torch.optim.Adadelta(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.6)
    with Run(sys.argv[1], {"model": model, "optimizer": optimizer, "scheduler": scheduler}) as run:
        for epoch in run.epochs(3):
            train(model, train_loader, optimizer, epoch, run)
            test(model, test_loader)
            scheduler.step()
    return [p.tolist() for p in model.parameters()]


if __name__ == "__main__":
    result = main()
