"""Keras 3's `fit`, on any back end."""

import math
import os
import sys
from pathlib import Path
from typing import Any

import keras

from stepkeeper._base import log
from stepkeeper._run import TrainerRun
from stepkeeper.checkpoint import Checkpointer

# What ModelCheckpoint, EarlyStopping and ReduceLROnPlateau have seen so far. A backup of Keras's lacks it.
_PROGRESS = ("best", "best_epoch", "best_weights", "wait", "cooldown_counter")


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
        self._resumed: dict[str, Any] = {}  # waits until the other callbacks have begun, and reset themselves

    def on_train_begin(self, logs: Any = None) -> None:
        # No hook gives the other callbacks, but the list that calls this one has them.
        self._others = getattr(sys._getframe(1).f_locals.get("self"), "callbacks", [])
        built, last = {"learning rate": self._rate()}, self._run.last_checkpoint
        self._first_step = self._step_at_epoch = int(Path(last).name.removeprefix("step-")) if last else 0
        if last:
            self._backup(last).on_train_begin()
            self._resumed = {"progress": None, "rate": None}
            Checkpointer(Path(last, "callbacks")).restore(self._resumed)
        elements = sum(math.prod(each.shape) for each in self.model.weights)
        nbytes = 3 * 4 * elements  # in float32, with two moments for each
        self._run.begin(self._first_step, nbytes=nbytes, checkpoint=last, settings=built)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._batches = epoch, 0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # Unlike the hook after a batch, this one is always called on the training thread.
        if self._resumed:
            self._catch_up()
            log.warning(
                f"Keras goes on from the start of epoch {self._epoch + 1}, and its backup has no random "
                "streams, so the resume may not be bit for bit"
            )
        if self._run.end_step(self._step_at_epoch + batch):
            self._save(self._epoch, self._rate())

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._batches = max(self._batches, batch + 1)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._step_at_epoch += min(self._batches, self.params["steps"] or self._batches)
        self._run.end_step(self._step_at_epoch)  # a save waits until the other callbacks have seen this epoch
        self._run.log(logs or {})

    def on_train_end(self, logs: Any = None) -> None:
        if self._resumed:
            self._catch_up()
        elif self._step_at_epoch > self._first_step:
            has_stopped_early = any(getattr(each, "stopped_epoch", 0) for each in self._others)
            self._save(self.params["epochs"] if has_stopped_early else self._epoch + 1, None)
        self._run.end()

    def _catch_up(self) -> None:
        resumed, self._resumed = self._resumed, {}
        for key, callback in self._by_key().items():
            vars(callback).update(resumed["progress"].get(key, {}))
        if resumed["rate"] is not None and self._rate() is not None:  # it has been scheduled once more
            self.model.optimizer.learning_rate = resumed["rate"]

    def _save(self, next_epoch: int, rate: float | None) -> None:
        def write(folder: str) -> None:
            self._backup(folder).on_epoch_end(next_epoch - 1)
            callbacks = self._by_key().items()
            progress = {
                key: {name: vars(each)[name] for name in _PROGRESS if name in vars(each)}
                for key, each in callbacks
            }
            with Checkpointer(Path(folder, "callbacks")) as checkpointer:
                checkpointer.save(0, {"progress": progress, "rate": rate})

        self._run.save(write)

    def _by_key(self) -> dict[str, Any]:
        monitors = (each for each in self._others if hasattr(each, "monitor"))
        return {
            f"{type(each).__name__} {each.monitor} {getattr(each, 'filepath', '')}": each for each in monitors
        }

    def _rate(self) -> float | None:
        """None if a schedule gives it."""
        rate = getattr(self.model.optimizer, "learning_rate", None)
        return float(str(rate.numpy())) if isinstance(rate, keras.Variable) else None

    def _backup(self, folder: str) -> Any:
        backup = keras.callbacks.BackupAndRestore(folder)
        backup.set_model(self.model)
        return backup
