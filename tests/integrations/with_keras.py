import keras
import numpy as np
from mishaps import befall, note

from stepkeeper.integrations import KerasCallback


def main(mishaps, rate=0.1, is_choosy=False, **options):
    """Three epochs of four steps."""

    class Unlucky(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            note("steps", step := int(self.model.optimizer.iterations.numpy()))
            befall(mishaps.get(str(step)))

    note("backend", keras.backend.backend())
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(rate), "mse", jit_compile=keras.backend.backend() == "jax")
    x = np.linspace(0, 1, 24).reshape(8, 3)
    callbacks = [KerasCallback("run", **options), Unlucky()]
    callbacks.append(keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2))
    if is_choosy:  # no epoch is good enough after the first
        callbacks.append(
            keras.callbacks.EarlyStopping("loss", 9, patience=1, mode="min", restore_best_weights=True)
        )
    model.fit(x, x[:, :1], batch_size=2, epochs=3, shuffle=False, callbacks=callbacks, verbose=0)
    note("result", model.get_weights()[0].tolist())
