"""Lightning's `Trainer`."""

import functools
import math
import os
import sys
from typing import Any

from stepkeeper._base import log
from stepkeeper._run import TrainerRun
from stepkeeper.checkpoint import CheckpointError
from stepkeeper.coordinator import Preempted

# It comes as two packages, and a Trainer takes only the callbacks of its own.
if "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules:
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback

_SIGINT_STATUS = 130


class LightningCallback(Callback):  # type: ignore[misc]
    """Saves Lightning's own checkpoint on a signal, at the time limit, every ten minutes and at the end.

        keeper = LightningCallback("runs/first")
        Trainer(callbacks=[keeper]).fit(model, ckpt_path=keeper.last_checkpoint)

    Args:
        directory: the run's folder, with the newest two checkpoints in `trainer/`.
        options: those of `TrainerRun`, such as `time_limit_secs` and `sinks`.
    """

    # Lightning spends about 5 microseconds on each hook that it calls, and passes over one that is None.
    on_before_backward = on_after_backward = on_before_zero_grad = on_before_optimizer_step = None
    on_train_batch_start: Any = None  # `_save_before_batch`, while a save is owed

    def __init__(self, directory: str | os.PathLike[str], **options: Any) -> None:
        self._run = TrainerRun(directory, **options)
        self._first_step = self._step = self._log_at = 0
        self._has_begun = False
        self._metrics: dict[str, Any] = {}

    @property
    def last_checkpoint(self) -> str | None:
        """What to pass as `ckpt_path`. It is None until there is one."""
        return self._run.last_checkpoint

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        self._has_begun = False
        self._built = {"learning rate": [float(each.defaults.get("lr") or 0) for each in trainer.optimizers]}

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._first_step = self._step = self._log_at = step = trainer.global_step
        if step == 0 and self.last_checkpoint and not trainer.ckpt_path:
            advice = (
                "pass ckpt_path=callback.last_checkpoint to fit or, to start afresh, choose another directory"
            )
            raise CheckpointError(
                f"the trainer starts from step 0, but {self.last_checkpoint} exists: {advice}"
            )
        # Lightning restores what EarlyStopping has counted, but not that it has stopped.
        if any(each.wait_count >= max(each.patience, 1) for each in trainer.early_stopping_callbacks):
            trainer.should_stop = True
        nbytes = 3 * sum(each.nbytes for each in module.parameters())  # with two moments for each
        self._has_begun, self.on_train_batch_start = True, None
        self._metrics = dict(trainer.callback_metrics)  # of the sanity check
        self._run.begin(step, _total_steps(trainer, module), nbytes, trainer.ckpt_path, self._built)
        if step and trainer.is_global_zero and not trainer.fit_loop.done:
            _tell_what_starts_over(trainer)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._log(trainer)  # the last epoch's metrics are complete only now

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        # Gradients that wait for an update are in no checkpoint, so only a batch that made one ends a step.
        if (step := trainer.global_step) == self._step:
            return
        self._step, owes_save = step, self._run.end_step(step)
        if step >= self._log_at:
            self._log_at = step + (trainer.log_every_n_steps or sys.maxsize)
            self._log(trainer)
        if owes_save and (trainer.is_last_batch or _validates_or_ends_after(trainer, index)):
            # Resumed from here, Lightning would skip that validation, or miscount the epochs.
            self.on_train_batch_start = self._save_before_batch
        elif owes_save:
            self._save(trainer)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self._log(trainer)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        if self._step > self._first_step:
            self._log(trainer)
            self._save(trainer)
        self._run.end()

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        if not self._has_begun and trainer.global_step:  # it was resumed at its end
            self.on_train_start(trainer, module)
            self._run.end()

    def _log(self, trainer: Any) -> None:
        """Lightning keeps each metric's last value for good, so only those that it has replaced are new."""
        before, self._metrics = self._metrics, dict(trainer.callback_metrics)
        self._run.log({name: each for name, each in self._metrics.items() if each is not before.get(name)})

    def _save_before_batch(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        self.on_train_batch_start = None
        # A loader that has a state has moved past this batch, so then the step goes first, if that will do.
        is_stateful = hasattr(trainer.train_dataloader, "state_dict")
        if not is_stateful or _validates_or_ends_after(trainer, index + trainer.accumulate_grad_batches - 1):
            self._save(trainer)

    def _save(self, trainer: Any) -> None:
        try:
            self._run.save(functools.partial(_write, trainer), ".ckpt")
        except KeyboardInterrupt:  # which Lightning would turn into status 1
            raise Preempted(_SIGINT_STATUS, "SIGINT") from None


def _tell_what_starts_over(trainer: Any) -> None:
    lacks = "neither the random streams nor the place in the data"
    if hasattr(trainer.train_dataloader, "state_dict"):
        lacks = "no random streams"
    log.warning(f"Lightning's checkpoint has {lacks}, so the resume may not be bit for bit")


def _total_steps(trainer: Any, module: Any) -> int | None:
    """`estimated_stepping_batches` would open the loader once more."""
    per_epoch = math.ceil(min(trainer.num_training_batches / trainer.accumulate_grad_batches, sys.maxsize))
    totals = [
        each for each in (trainer.max_steps, (trainer.max_epochs or -1) * per_epoch) if 0 < each < sys.maxsize
    ]
    return min(totals, default=None) if module.automatic_optimization else None


def _validates_or_ends_after(trainer: Any, index: int) -> bool:
    validates = trainer.enable_validation and (index + 1) % (trainer.val_check_batch or math.inf) == 0
    return bool(validates or index + 1 >= trainer.num_training_batches)


def _write(trainer: Any, path: str) -> None:
    trainer.save_checkpoint(path, weights_only=False)
    trainer.strategy.checkpoint_io.teardown()  # waits for one that writes in the background
