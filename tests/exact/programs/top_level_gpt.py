"""A script's top level: a prefetched batch, a learning rate by formula, periodic evaluation and a clock."""

import math
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn

from stepkeeper import Run

max_iters, warmup_iters, eval_interval, block_size = 12, 3, 4, 6
torch.manual_seed(11)
tokens = torch.randint(10, (300,))
splits = {"train": tokens[:240], "val": tokens[240:]}
model = nn.Sequential(nn.Embedding(10, 8), nn.LayerNorm(8), nn.Dropout(0.2), nn.Linear(8, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)


def get_batch(split):
    starts = torch.randint(len(splits[split]) - block_size, (4, 1))
    windows = splits[split][starts + torch.arange(block_size + 1)]
    return windows[:, :-1], windows[:, 1:]


@torch.no_grad()
def estimate_loss():
    model.eval()
    x, y = get_batch("val")
    loss = F.cross_entropy(model(x).transpose(1, 2), y)
    model.train()
    return loss.item()


best_val_loss = 1e9
X, Y = get_batch("train")
t0 = time.time()
with Run(sys.argv[1], {"model": model, "optimizer": optimizer}) as run:
    run.carry("best_val_loss")  # pasted
    run.ignore("t0")  # pasted
    for it in run.steps(max_iters):
        lr = 0.01 * min(1, (it + 1) / warmup_iters) * (1 + math.cos(math.pi * it / max_iters))
        for param_group in optimizer.param_groups:
            param_group["lr"] = lr
        if it % eval_interval == 0:
            best_val_loss = min(best_val_loss, estimate_loss())
        loss = F.cross_entropy(model(X).transpose(1, 2), Y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        X, Y = get_batch("train")
        t1 = time.time()
        dt = t1 - t0
        t0 = t1
        print(f"iter {it}: loss {loss.item():.4f}, {dt * 1000:.1f} ms")

result = [[p.tolist() for p in model.parameters()], best_val_loss]
