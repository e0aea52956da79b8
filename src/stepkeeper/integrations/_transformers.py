"""The `Trainer` of Hugging Face's transformers."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState

from stepkeeper._base import sync
from stepkeeper._run import TrainerRun
from stepkeeper.checkpoint import CheckpointError


class TransformersCallback(TrainerCallback):  # type: ignore[misc]
    """Has the Trainer save its own checkpoint, in its `output_dir`, on a signal and at the time limit.

        keeper = TransformersCallback("runs/first")
        trainer = Trainer(model, args, train_dataset=data, callbacks=[keeper])
        trainer.train(resume_from_checkpoint=keeper.last_checkpoint)

    Args:
        directory: the run's folder. It may be the `output_dir`.
        options: those of `TrainerRun`. `save_every_secs` is off by default, in favour of `save_steps`.
    """

    def __init__(self, directory: str | os.PathLike[str], **options: Any) -> None:
        options.setdefault("save_every_secs", None)
        self._run = TrainerRun(directory, **options)
        self._output_dir = self._run.directory
        self._is_over, self._patience, self._saved_step = False, 0, 0
        self._spares_last_checkpoint = False

    @property
    def last_checkpoint(self) -> str | None:
        """What to pass as `resume_from_checkpoint`: the newest that no kill has cut short, or None."""
        whole = {}
        for state in self._output_dir.glob("checkpoint-*/trainer_state.json"):  # which is written last
            with contextlib.suppress(ValueError, OSError):
                whole[TrainerState.load_from_json(state).global_step] = str(state.parent)
        return whole[max(whole)] if whole else None

    def on_init_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._output_dir = Path(args.output_dir)
        self._patience = _early_stopping(state, "args", "early_stopping_patience")

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **others: Any) -> None:
        self._output_dir, step = Path(args.output_dir), state.global_step
        if args.save_only_model:
            raise ValueError("turn save_only_model off: a stop would lose the optimizer's state")
        if step == 0 and self.last_checkpoint:
            advice = (
                "pass resume_from_checkpoint=callback.last_checkpoint to train, or choose another output_dir"
            )
            raise CheckpointError(
                f"the trainer starts from step 0, but {self.last_checkpoint} exists: {advice}"
            )
        if step and not args.restore_callback_states_from_checkpoint:
            # No hook gives the other callbacks, but the handler that calls this one has them.
            _restore_progress(getattr(sys._getframe(1).f_locals.get("self"), "callbacks", []), state)
        misses = _early_stopping(state, "attributes", "early_stopping_patience_counter")
        self._is_over, self._saved_step = step >= state.max_steps or 0 < self._patience <= misses, step
        nbytes = sum(each.nbytes * (3 if each.requires_grad else 1) for each in model.parameters())
        checkpoint = self._folder_of(step) if self._folder_of(step).exists() else None
        self._run.begin(step, state.max_steps, nbytes, checkpoint, {"learning rate": args.learning_rate})

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, model: Any, **others: Any) -> None:
        if self._is_over:  # the Trainer takes a step before it looks whether it is done
            model.zero_grad()

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self._is_over:
            state.global_step -= 1
            _do_nothing_more(control)
        # A resume would skip the evaluation at the end of an epoch, so there the save comes after it.
        elif self._run.end_step(state.global_step) and state.epoch % 1:
            control.should_save = True

    def on_epoch_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self._is_over:
            _do_nothing_more(control)
        elif self._run.end_step(state.global_step) or control.should_training_stop:
            control.should_save = control.should_save or state.global_step > self._saved_step

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **others: Any) -> None:
        if not self._is_over:  # its summary would be of no steps
            self._run.log(logs)
        # After its summary the Trainer deletes all but the best, and a restart would train on from that.
        if "train_runtime" in logs and args.save_total_limit == 1:
            args.save_total_limit, self._spares_last_checkpoint = 2, True

    def on_save(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._saved_step, folder = state.global_step, self._folder_of(state.global_step)
        if self._run.is_stopping and args.should_save:  # the machine may be about to lose its power
            sync(*folder.iterdir(), folder, folder.parent)
        self._run.note_saved(folder)

    def on_train_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self._spares_last_checkpoint:
            args.save_total_limit, self._spares_last_checkpoint = 1, False
        self._run.end()

    def _folder_of(self, step: int) -> Path:
        return self._output_dir / f"checkpoint-{step}"


def _restore_progress(callbacks: list[Any], state: Any) -> None:
    """Give each callback what it had counted. Its arguments stay those of the program."""
    for callback in callbacks:
        saved = (state.stateful_callbacks or {}).get(type(callback).__name__)
        if isinstance(saved, dict):
            vars(callback).update(saved.get("attributes", {}))


def _early_stopping(state: Any, part: str, name: str) -> int:
    saved = (state.stateful_callbacks or {}).get("EarlyStoppingCallback")
    return int(saved[part][name]) if isinstance(saved, dict) else 0


def _do_nothing_more(control: Any) -> None:
    control.should_training_stop = True
    control.should_save = control.should_log = control.should_evaluate = False
