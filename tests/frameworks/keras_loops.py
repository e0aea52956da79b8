"""Keras custom loops as its guides write them. As a script, it checks the back end in use."""

import sys
from pathlib import Path

import keras
import numpy as np
from exact_support import Warnings, assert_exact

from stepkeeper import Run
from stepkeeper.checkpoint import digest_of_all

DATA = np.random.default_rng(0).normal(size=(4, 8, 3)).astype("float32")


class Net(keras.Model):
    """It has no variables until its first call."""

    def __init__(self):
        super().__init__()
        self.stack = [keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)]
        self.head = keras.layers.Dense(1)

    def call(self, x, training=False):
        for layer in self.stack:
            x = layer(x, training=training)
        return self.head(x)


def gradients_of(model, x):
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = keras.ops.mean(model(x, training=True) ** 2)
        return loss, tape.gradient(loss, model.trainable_weights)
    model.zero_grad()
    loss = keras.ops.mean(model(x, training=True) ** 2)
    loss.backward()
    return loss.detach(), [each.value.grad for each in model.trainable_weights]


def stateful_loop(folder, epochs=2, rate=0.01):
    keras.utils.set_random_seed(0)
    model, optimizer, mean = Net(), keras.optimizers.Adam(rate), keras.metrics.Mean()
    with Run(folder, {"optimizer": optimizer, "model": model, "mean": mean}) as run:
        for _ in run.epochs(epochs):
            for x in run.batches(DATA):
                loss, gradients = gradients_of(model, keras.ops.add(x, keras.random.normal(x.shape)))
                optimizer.apply(gradients, model.trainable_weights)
                mean.update_state(loss)
                if run.step == 1:
                    model.stack[0].trainable, model.stack[2].rate = False, 0.25
                run.log(loss=loss)
    return digest_of_all([model, optimizer, mean]), float(optimizer.learning_rate.numpy())


def compiled_loop(folder, epochs=2, rate=0.01):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dropout(0.5), keras.layers.Dense(1)])
    model.compile(keras.optimizers.AdamW(rate), "mse", jit_compile=False)
    with Run(folder, {"model": model}) as run:
        for _ in run.epochs(epochs):
            for x in run.batches(DATA):
                run.log(loss=model.train_on_batch(x, x[:, :1]))
    return digest_of_all(model), float(model.optimizer.learning_rate.numpy())


def stateless_loop(folder):
    import jax

    keras.utils.set_random_seed(0)
    model, optimizer = Net(), keras.optimizers.Adam(0.01)
    model(DATA[0])
    optimizer.build(model.trainable_variables)

    def loss_of(weights, others, x):
        y, others = model.stateless_call(weights, others, x, training=True)
        return (y**2).mean(), others

    @jax.jit
    def train_step(state, x):
        weights, others, moments = state
        gradients, others = jax.grad(loss_of, has_aux=True)(weights, others, x)
        weights, moments = optimizer.stateless_apply(moments, gradients, weights)
        return weights, others, moments

    groups = model.trainable_variables, model.non_trainable_variables, optimizer.variables
    state = tuple([each.value for each in group] for group in groups)
    with Run(folder, {"model": model, "optimizer": optimizer}) as run:
        for _ in run.epochs(2):
            for x in run.batches(DATA):
                state = train_step(state, x)
    return digest_of_all(state)


def check(folder):
    loops = [compiled_loop] if keras.backend.backend() == "jax" else [compiled_loop, stateful_loop]
    if keras.backend.backend() == "jax":
        assert_exact(folder / "stateless", stateless_loop, strides=[3])
    for loop in loops:
        assert_exact(folder / loop.__name__, loop, strides=[3])
        with Warnings() as said:
            _, rate = loop(folder / loop.__name__ / "unbroken", epochs=3, rate=0.5)
        assert rate == 0.5
        assert len(said) == 1, said
        assert "learning_rate 0.01 -> 0.5" in said[0], said


if __name__ == "__main__":
    check(Path(sys.argv[1]))
    print(keras.backend.backend())
