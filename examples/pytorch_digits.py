"""Train a small convolutional network with PyTorch. Stop it at any moment; start it again to go on."""

import argparse
from pathlib import Path

import torch
from digits_model import load_data
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from stepkeeper import Run


def load_tensors() -> list[TensorDataset]:
    """The training examples and the held-out ones."""
    return [TensorDataset(*map(torch.from_numpy, examples)) for examples in load_data()]


def new_model() -> nn.Module:
    return nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        nn.Conv2d(1, 16, 3),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.3),
        nn.Linear(16 * 6 * 6, 10),
    )


@torch.no_grad()
def accuracy(model: nn.Module, examples: TensorDataset) -> float:
    pixels, labels = examples.tensors
    model.eval()
    right = model(pixels).argmax(dim=1) == labels
    model.train()
    return right.float().mean().item()


def main(directory: Path, epochs: int, workers: int) -> None:
    torch.manual_seed(0)
    training_data, held_out = load_tensors()
    loader = DataLoader(training_data, batch_size=32, shuffle=True, num_workers=workers)
    model = new_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)

    state = {"model": model, "optimizer": optimizer, "schedule": schedule}
    with Run(directory, state, save_every_secs=5) as run:
        print(f"starting at step {run.step}")
        for _ in run.epochs(epochs):
            for pixels, labels in run.batches(loader):
                with run.span("forward"):
                    loss = nn.functional.cross_entropy(model(pixels), labels)
                with run.span("backward"):
                    optimizer.zero_grad()
                    loss.backward()
                optimizer.step()
                run.log(loss=loss)
            schedule.step()
            run.log(accuracy=accuracy(model, held_out))
    print(f"{run.stats.summary()}\nheld-out accuracy {accuracy(model, held_out):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", type=Path, default="runs/pytorch-digits")
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--workers", type=int, default=1)
    main(**vars(parser.parse_args()))
