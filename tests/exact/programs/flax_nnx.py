"""Flax nnx: a model with dropout and batch statistics, and an optimizer, both changed in place."""

import sys

import jax
import numpy as np
import optax
from flax import nnx

from stepkeeper import Run


class MLP(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(6, 16, rngs=rngs)
        self.norm = nnx.BatchNorm(16, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.out = nnx.Linear(16, 1, rngs=rngs)

    def __call__(self, x):
        return self.out(self.dropout(nnx.relu(self.norm(self.hidden(x)))))


@nnx.jit
def train_step(model, optimizer, x, y):
    loss, grads = nnx.value_and_grad(lambda model: ((model(x) - y) ** 2).mean())(model)
    optimizer.update(model, grads)
    return loss


data = np.random.default_rng(10).normal(size=(3, 8, 6)).astype(np.float32)
batches = [(x, x.sum(1, keepdims=True)) for x in data]
model = MLP(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.sgd(0.05, momentum=0.9), wrt=nnx.Param)

with Run(sys.argv[1], {"model": model, "optimizer": optimizer}) as run:
    for _ in run.epochs(3):
        model.train()
        for x, y in run.batches(batches):
            run.log(loss=train_step(model, optimizer, x, y))
        model.eval()

result = [leaf.tolist() for leaf in jax.tree.leaves(nnx.state(model, (nnx.Param, nnx.BatchStat)))]
