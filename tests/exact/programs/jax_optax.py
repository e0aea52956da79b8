"""Plain JAX with optax: pytrees in variables, and a key that is split above the batch loop and inside it."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

from stepkeeper import Run

rng = np.random.default_rng(11)
inputs = rng.normal(size=(24, 6)).astype(np.float32)
targets = inputs.sum(1)
params = {"w1": jnp.asarray(rng.normal(0, 0.3, (6, 16))), "w2": jnp.asarray(rng.normal(0, 0.3, 16))}
tx = optax.adam(0.02)
opt_state = tx.init(params)
key = jax.random.PRNGKey(11)


def loss_fn(params, x, y, key):
    hidden = jnp.tanh(x @ params["w1"])
    hidden *= jax.random.bernoulli(key, 0.8, hidden.shape) / 0.8
    return jnp.mean((hidden @ params["w2"] - y) ** 2)


@jax.jit
def update(params, opt_state, x, y, key):
    updates, opt_state = tx.update(jax.grad(loss_fn)(params, x, y, key), opt_state)
    return optax.apply_updates(params, updates), opt_state


with Run(sys.argv[1], {"params": params, "opt_state": opt_state}) as run:
    for _ in run.epochs(3):
        key, shuffle_key = jax.random.split(key)
        order = np.asarray(jax.random.permutation(shuffle_key, 24))
        for rows in run.batches(order.reshape(3, 8)):
            key, dropout_key = jax.random.split(key)
            params, opt_state = update(params, opt_state, inputs[rows], targets[rows], dropout_key)

result = [[leaf.tolist() for leaf in jax.tree.leaves(params)], key.tolist()]
