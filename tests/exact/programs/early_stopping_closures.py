"""Closures over a function's variables: a job that validates, keeps the best weights and stops early."""

import copy
import sys

import torch
from torch import nn

from stepkeeper import Run


def main():
    torch.manual_seed(23)
    x, y = torch.randn(48, 6), torch.randn(48, 1)
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    best_loss, misses, patience = float("inf"), 0, 4
    best_weights = copy.deepcopy(model.state_dict())

    def train_step():
        rows = torch.randint(32, (8,))
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x[rows]), y[rows]).backward()
        optimizer.step()

    def validate(step):
        nonlocal best_loss, best_weights, misses
        model.eval()
        with torch.no_grad():
            loss = nn.functional.mse_loss(model(x[32:]), y[32:]).item()
        model.train()
        if loss < best_loss - 0.2:
            best_loss, best_weights, misses = loss, copy.deepcopy(model.state_dict()), 0
        else:
            misses += 1
        if misses >= patience:
            print(f"stopping early at step {step}")
            run.finish()

    with Run(sys.argv[1], {"model": model, "optimizer": optimizer}) as run:
        run.carry("best_loss", "misses")  # pasted
        run.every(validate, steps=2)
        for _ in run.steps(12):
            train_step()
    last = [p.tolist() for p in model.parameters()]
    return [last, [w.tolist() for w in best_weights.values()], best_loss, misses, run.step]


result = main()
