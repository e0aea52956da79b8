"""Data-parallel training that any rank's signal stops cleanly, and that resumes bit for bit.

    torchrun --nproc-per-node 2 examples/ddp.py runs/ddp

Interrupt it and run it again. The loop is the same as for one process.
"""

import argparse
import hashlib

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from stepkeeper import Run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", help="where the run is kept; every rank must see the same one")
    parser.add_argument("--epochs", type=int, default=100)
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    train(arguments.directory, arguments.epochs)
    # Once the model is gone: if that is the last to let go of the group, gloo can deadlock on the GIL.
    dist.destroy_process_group()


def train(directory: str, epochs: int) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    pixels = pixels.float() / 16
    training = TensorDataset(pixels[:1500], labels[:1500])
    loader = DataLoader(training, batch_size=32, sampler=DistributedSampler(training))
    held_pixels, held_labels = pixels[1500:], labels[1500:]

    torch.manual_seed(rank)  # DDP gives every rank the weights of rank 0, and dropout stays each rank's own
    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    @torch.no_grad()
    def accuracy() -> float:
        network.eval()
        correct = (network(held_pixels[rank::ranks]).argmax(1) == held_labels[rank::ranks]).sum()
        network.train()
        dist.all_reduce(correct)
        return correct.item() / len(held_labels)

    with Run(directory, {"model": model, "optimizer": optimizer}, save_every_secs=60) as run:
        # Due by each rank's own clock, yet run by all at the same step: its all_reduce is safe.
        run.every(lambda step: run.log(accuracy=accuracy()), seconds=1, name="evaluate")
        for epoch in run.epochs(epochs):
            for x, y in run.batches(loader):
                loss = nn.functional.cross_entropy(model(x), y)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                run.log(loss=loss)
            if rank == 0 and epoch % 10 == 0:
                print(f"epoch {epoch} ended at step {run.step}", flush=True)

    final = accuracy()
    if rank == 0:
        weights = b"".join(parameter.detach().numpy().tobytes() for parameter in model.parameters())
        print(f"done: held-out accuracy {final:.1%}, weights {hashlib.sha256(weights).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
