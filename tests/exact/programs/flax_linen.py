"""Flax linen: a TrainState that each step rebinds, with a dropout key folded from its step."""

import sys

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState

from stepkeeper import Run


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.Dropout(0.2, deterministic=not train)(nn.relu(nn.Dense(16)(x)))
        return nn.Dense(1)(x)


@jax.jit
def train_step(state, x, y, key):
    def loss_fn(params):
        rngs = {"dropout": jax.random.fold_in(key, state.step)}
        return ((state.apply_fn({"params": params}, x, train=True, rngs=rngs) - y) ** 2).mean()

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


def main():
    rng = np.random.default_rng(9)
    x = rng.normal(size=(24, 6)).astype(np.float32)
    y = x.sum(1, keepdims=True)
    model = MLP()
    params = model.init(jax.random.key(0), x[:8], train=False)["params"]
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(0.02))
    dropout_key = jax.random.key(1)
    with Run(sys.argv[1], {"state": state, "rng": rng}) as run:
        for _ in run.epochs(3):
            for rows in run.batches(rng.permutation(24).reshape(3, 8)):
                state, loss = train_step(state, x[rows], y[rows], dropout_key)
                run.log(loss=loss)
    return [[leaf.tolist() for leaf in jax.tree.leaves(state.params)], int(state.step)]


result = main()
