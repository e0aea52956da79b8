"""Keras 3's `fit`, on any back end."""

import functools
import math
import os
from pathlib import Path
from typing import Any

import keras

from stepkeeper._run import TrainerRun


class KerasCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Saves as `BackupAndRestore` does on a signal, at the time limit, every ten minutes and at the end.

    It also restores. Keras begins the epoch of a stop again, with the weights and the optimizer as saved.

        model.fit(x, y, epochs=10, callbacks=[KerasCallback("runs/first")])

    Args:
        directory: the run's folder, with the newest two backups in `trainer/`. Each `fit` needs its own.
        options: those of `TrainerRun`, such as `time_limit_secs` and `sinks`.
    """

    async_safe = True  # or Keras would wait for the device after each batch

    def __init__(self, directory: str | os.PathLike[str], **options: Any) -> None:
        super().__init__()
        self._run = TrainerRun(directory, **options)
        self._epoch = self._first_step = self._step_at_epoch = self._batches = 0

    def on_train_begin(self, logs: Any = None) -> None:
        last = self._run.last_checkpoint
        self._first_step = self._step_at_epoch = int(Path(last).name.removeprefix("step-")) if last else 0
        if last:
            self._backup(last).on_train_begin()
        nbytes = (
            3 * 4 * sum(math.prod(each.shape) for each in self.model.weights)
        )  # with two moments for each
        self._run.begin(self._first_step, nbytes=nbytes)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._batches = epoch, 0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # Unlike the hook after a batch, this one is always called on the training thread.
        if self._run.end_step(self._step_at_epoch + batch):
            self._save()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._batches = max(self._batches, batch + 1)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch + 1
        self._step_at_epoch += min(self._batches, self.params["steps"] or self._batches)
        self._run.end_step(self._step_at_epoch)  # a save waits until the other callbacks have seen this epoch
        self._run.log(logs or {})

    def on_train_end(self, logs: Any = None) -> None:
        if self._step_at_epoch > self._first_step:
            self._save()
        self._run.end()

    def _save(self) -> None:
        self._run.save(functools.partial(self._write, self._epoch))

    def _write(self, next_epoch: int, folder: str) -> None:
        self._backup(folder).on_epoch_end(next_epoch - 1)

    def _backup(self, folder: str) -> Any:
        backup = keras.callbacks.BackupAndRestore(folder)
        backup.set_model(self.model)
        return backup
