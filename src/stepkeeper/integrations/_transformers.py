"""The `Trainer` of Hugging Face's transformers."""

import contextlib
import os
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

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **others: Any) -> None:
        self._output_dir = Path(args.output_dir)
        if args.save_only_model:
            raise ValueError("with save_only_model a checkpoint has no optimizer, so a stop would lose it")
        if state.global_step == 0 and self.last_checkpoint:
            advice = (
                "pass resume_from_checkpoint=callback.last_checkpoint to train, or choose another output_dir"
            )
            raise CheckpointError(
                f"the trainer starts from step 0, but {self.last_checkpoint} exists: {advice}"
            )
        nbytes = sum(each.nbytes * (3 if each.requires_grad else 1) for each in model.parameters())
        self._run.begin(state.global_step, state.max_steps, nbytes)

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self._run.end_step(state.global_step):
            control.should_save = True
            if self._run.is_stopping:  # an evaluation would come first, and may outlast the grace period
                control.should_evaluate = False
        elif control.should_training_stop and args.save_strategy == "no":
            control.should_save = True  # or a restart would train the end again

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **others: Any) -> None:
        self._run.log(logs)

    def on_save(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        folder = self._output_dir / f"checkpoint-{state.global_step}"
        if self._run.is_stopping and args.should_save:  # the machine may be about to lose its power
            sync(*folder.iterdir(), folder, folder.parent)
        self._run.note_saved(folder)

    def on_train_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._run.end()
