"""Train with JAX and optax. JAX's arrays never change, so each step puts its results back in the state."""

import argparse
import functools
from pathlib import Path

import jax
import numpy as np
import optax
from digits_model import Examples, initial_weights, load_data

from stepkeeper import Run

BATCH_SIZE = 32
KEPT = 0.8  # of the hidden units, by dropout

optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(optax.exponential_decay(1e-2, 2000, 0.5)))


def logits(params: optax.Params, pixels: jax.Array, dropout_key: jax.Array | None = None) -> jax.Array:
    hidden = jax.nn.relu(pixels @ params["w1"] + params["b1"])
    if dropout_key is not None:
        hidden *= jax.random.bernoulli(dropout_key, KEPT, hidden.shape) / KEPT
    return hidden @ params["w2"] + params["b2"]


@functools.partial(jax.jit, donate_argnames=("params", "moments"))
def train_step(
    batch: Examples, params: optax.Params, moments: optax.OptState, key: jax.Array
) -> tuple[dict, jax.Array]:
    key, dropout_key = jax.random.split(key)

    def loss_of(params: optax.Params) -> jax.Array:
        scores = logits(params, batch.pixels, dropout_key)
        return optax.softmax_cross_entropy_with_integer_labels(scores, batch.labels).mean()

    loss, gradients = jax.value_and_grad(loss_of)(params)
    updates, moments = optimizer.update(gradients, moments, params)
    return {"params": optax.apply_updates(params, updates), "moments": moments, "key": key}, loss


def accuracy(params: optax.Params, examples: Examples) -> jax.Array:
    return (logits(params, examples.pixels).argmax(axis=1) == examples.labels).mean()


def main(directory: Path, epochs: int) -> None:
    training_data, held_out = load_data()
    size = len(training_data.labels)
    params = jax.device_put(initial_weights(np.random.default_rng(0)))
    shuffle_key, key = jax.random.split(jax.random.key(0))

    def evaluate(step: int) -> None:
        run.log(accuracy=accuracy(state["params"], held_out))

    state = {"params": params, "moments": optimizer.init(params), "key": key}
    with Run(directory, state, save_every_secs=5) as run:
        print(f"starting at step {run.step}")
        run.every(evaluate, epochs=1)
        for epoch in run.epochs(epochs):
            order = np.asarray(jax.random.permutation(jax.random.fold_in(shuffle_key, epoch), size))
            for rows in run.batches(order[size % BATCH_SIZE :].reshape(-1, BATCH_SIZE)):
                batch = Examples(training_data.pixels[rows], training_data.labels[rows])
                updated, loss = train_step(batch, **state)
                state.update(updated)
                run.log(loss=loss)
    print(f"held-out accuracy {accuracy(state['params'], held_out):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", type=Path, default="runs/jax-digits")
    parser.add_argument("--epochs", type=int, default=500)
    main(**vars(parser.parse_args()))
