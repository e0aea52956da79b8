"""`TrainerRun`: all of a run but its checkpoints, for a trainer that owns the loop and saves by itself."""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from time import monotonic_ns
from typing import Any

from stepkeeper._base import (
    Duration,
    log,
    optional,
    to_seconds,
    warn_of_missing_apis,
    whole_number,
    write_atomically,
)
from stepkeeper._buckets import is_url, location_of
from stepkeeper._history import RESERVED, RunFolder, SinkFunction, Trainer, named_sinks
from stepkeeper._loop import CHECKPOINT, Period, SaveRequest
from stepkeeper.checkpoint import CheckpointError, Retention
from stepkeeper.coordinator import Coordinator, Preempted

from ._attempt import Attempt
from ._launcher import new_counters
from ._limits import time_limit_from_now
from ._probe import PLAN_VARIABLE
from ._settings import describe_edit, edits_between, outline
from ._trainer_checkpoints import TrainerCheckpoints
from ._training import Options, Saving, Training
from ._unwinding import UnwindWatch

_SUBFOLDER = "trainer"
_SETTINGS_NAME = "trainer-settings.json"


class TrainerRun:
    """What a callback needs to give a trainer a safe stop, a time limit, `status` and the report.

    The trainer saves and restores its own state, so whether a resume is exact is up to it.

        run.begin(trainer.step)                 # when training starts
        if run.end_step(trainer.step):          # after each step
            run.save(trainer.save)              # raises if the run is to stop
        run.end()                               # when training has ended

    Args:
        directory: the run's folder.
        save_every_secs: how often the trainer is asked to save, besides at a stop. None is for never.
        time_limit_secs, step_timeout_secs, sinks: as for `Run`.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        save_every_secs: Duration | None = 600,
        time_limit_secs: Duration | None = None,
        step_timeout_secs: Duration | None = None,
        sinks: Iterable[SinkFunction] = (),
    ) -> None:
        if is_url(location := location_of(directory)):
            raise ValueError(f"a trainer saves to a folder, so its run needs one too; got {location!r}")
        if os.environ.get(PLAN_VARIABLE):
            raise SystemExit("stepkeeper check needs a Run: a trainer's checkpoints are not ours to compare")
        self.directory = location
        self._save_every_secs = optional(to_seconds, save_every_secs, "save_every_secs")
        self._limit, self._has_own_limit = time_limit_from_now(time_limit_secs), time_limit_secs is not None
        self._timeout = optional(to_seconds, step_timeout_secs, "step_timeout_secs")
        self._sinks = named_sinks(sinks)
        self._checkpoints = TrainerCheckpoints(location / _SUBFOLDER)
        self._open: _OpenRun | None = None

    @property
    def last_checkpoint(self) -> str | None:
        """The path of the newest that `save` has made, for the trainer to resume from."""
        return next(map(str, reversed(self._checkpoints.by_step().values())), None)

    @property
    def is_stopping(self) -> bool:
        """Whether the run ends once the trainer has saved."""
        return self._open is not None and self._open.interruption is not None

    def begin(
        self,
        step: int,
        total_steps: int | None = None,
        nbytes: int = 0,
        checkpoint: str | os.PathLike[str] | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        """Training starts. From here on signals are handled, and the trainer's errors are recorded.

        Args:
            step: how many steps the trainer has finished, those before a resume included.
            total_steps: at which it will end, if that is known.
            nbytes: about the size of a checkpoint, so that the time limit leaves room for the first.
            checkpoint: the one that the trainer has resumed from, for messages.
            settings: plain values that the program gives and a checkpoint overrides. An edit to one is named.

        Raises:
            CheckpointError: the folder is in use, or holds the checkpoints of a `Run`.
        """
        self.end()
        warn_of_missing_apis()
        folder = RunFolder(self.directory)
        if folder.storage.committed():
            raise CheckpointError(
                f"{folder.location!r} has the checkpoints of a Run: choose another directory"
            )
        resumed_from = os.path.abspath(checkpoint) if checkpoint and step else None
        trainer = Trainer(whole_number(step, "step", 0), resumed_from, nbytes / folder.storage.write_speed())
        self._open = opened = _OpenRun(trainer, self.end)
        try:
            opened.enter(self._options(folder, trainer), total_steps, self._save_every_secs)
            if opened.training.context.leads:
                self._checkpoints.go_on_from(step)
                _name_edits(folder.stats / _SETTINGS_NAME, outline(dict(settings or {})), is_resumed=step > 0)
        except BaseException as error:
            self.end(error)
            raise

    def end_step(self, step: int) -> bool:
        """The trainer has finished `step` steps. Returns whether it owes a save, alike on all ranks."""
        # This is the path of every step, so it makes as few calls as it can.
        opened = self._open or self._opened()
        counters = opened.counters
        try:
            while counters.step < step and opened.interruption is None:
                opened.end_step()
        except (Preempted, KeyboardInterrupt) as interruption:
            opened.hold(interruption)
        return opened.owes_save and opened.ask_for_save(step)

    def log(self, values: Mapping[str, Any]) -> None:
        """Record those of `values` that are numbers, for the last step that has ended."""
        if self._open is None:
            return
        for name, value in values.items():
            if name not in RESERVED:
                with contextlib.suppress(TypeError):
                    self._open.training.recorder.metrics.log({name: value})

    def save(self, write: Callable[[str], object], suffix: str = "") -> None:
        """Have the trainer save in the run's folder, where the newest two stay, and then `note_saved`.

        Args:
            write: makes a file or a folder at the path that it is given. All ranks call it.
            suffix: for the end of that path, such as ".ckpt".
        """
        opened = self._opened()
        context = opened.training.context
        opened.begin_save()
        with context.counters.waiting():
            staged = self._checkpoints.stage(context.counters.step, suffix)
            write(str(staged))
            path = context.team.decide("trainer", lambda: str(self._checkpoints.commit(staged)))
        self.note_saved(path)

    def note_saved(self, path: str | os.PathLike[str]) -> None:
        """The trainer has saved the last step that has ended, at `path`.

        Raises:
            Preempted, KeyboardInterrupt: the run was to stop, and has now ended.
        """
        opened = self._opened()
        opened.end_save(os.path.abspath(path))
        if interruption := opened.interruption:
            self.end(interruption)
            raise interruption

    def end(self, error: BaseException | None = None) -> None:
        """Training has ended, by itself or with `error`. A second call does nothing."""
        opened, self._open = self._open, None
        if opened:
            opened.close(error)

    def _options(self, folder: RunFolder, trainer: Trainer) -> Options:
        """Nothing is ever saved to the storage. It is there for its claim on the folder."""
        return Options(
            folder,
            Saving(folder.storage, Retention(None, None, None), allocator=None, takes_snapshots=False),
            save_every=Period(None, None),
            resume=True,
            time_limit=self._limit,
            has_own_time_limit=self._has_own_limit,
            step_timeout_secs=self._timeout,
            progress=False,
            sinks=self._sinks,
            trainer=trainer,
        )

    def _opened(self) -> _OpenRun:
        if self._open is None:
            raise RuntimeError("this works only between `begin` and `end`")
        return self._open


def _name_edits(path: Path, settings: dict[str, Any], is_resumed: bool) -> None:
    """Warn of `settings` that differ from those with which the run began, which are kept at `path`."""
    with contextlib.suppress(OSError, ValueError):
        if not (is_resumed and path.exists()):
            return write_atomically(path, json.dumps(settings).encode())
        if edits := list(edits_between(json.loads(path.read_bytes()), settings)):
            changes = "; ".join(map(describe_edit, edits))
            log.warning(
                f"the trainer goes on with the settings in its checkpoint, and ignores this edit: {changes}"
            )


class _OpenRun:
    """One attempt. A stop waits here as `interruption` until the trainer has saved."""

    training: Training

    def __init__(self, trainer: Trainer, on_error: Callable[[BaseException], None]) -> None:
        self._trainer, self._on_error, self.counters = trainer, on_error, new_counters()
        self._watch: UnwindWatch | None = None
        self._attempt: Attempt | None = None
        self._longest_save_secs = 0.0
        self._save_began_ns: int | None = None
        self.owes_save = False
        self.interruption: BaseException | None = None

    def enter(self, options: Options, total_steps: int | None, save_every_secs: float | None) -> None:
        self.counters.resume(self._trainer.saved_step, 0)
        self.counters.total_steps = total_steps
        self._attempt = Attempt(options, self.counters, Coordinator())
        self.training = training = self._attempt.open({}, sys._getframe())
        training.boundary.add(SaveRequest(save_every_secs, training.context, self._ask_to_save))
        training.recorder.end_start_up()
        training.driver.begin_step()
        self.end_step = training.driver.end_step
        self._watch = UnwindWatch(self._on_error)

    def hold(self, interruption: BaseException) -> None:
        if interruption is not self.training.shutdown.raised:  # a second Ctrl-C
            raise interruption
        self.interruption, self.owes_save = interruption, True

    def ask_for_save(self, step: int) -> bool:
        """The trainer may go on for a step or two before it can save, also after a stop."""
        self.counters.step = max(step, self.counters.step)
        self.begin_save()
        return True

    def begin_save(self) -> None:
        self._save_began_ns = monotonic_ns()

    def end_save(self, path: str) -> None:
        began, self._save_began_ns = self._save_began_ns, None
        if began is not None:
            self.training.context.stats.series(CHECKPOINT).record(began, now := monotonic_ns())
            self._longest_save_secs = max(self._longest_save_secs, (now - began) / 1e9)
            self._trainer.save_secs = self._longest_save_secs
            self.training.driver.begin_step()
        self.owes_save = False
        self.training.recorder.note_trainer_checkpoint(path)

    def close(self, error: BaseException | None) -> None:
        if self._watch:
            self._watch.close()
        if self._attempt:
            self._attempt.close(error, lambda: None)

    def _ask_to_save(self, step: int) -> None:
        self.owes_save = True
