"""`Run`: the front door to checkpoints, jobs, signals and stats for a loop that stays the user's."""

import inspect
import itertools
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from functools import partial
from typing import Any, Self, overload

from stepkeeper._base import (
    Duration,
    note_user_module,
    optional,
    to_seconds,
    warn_of_missing_apis,
    whole_number,
)
from stepkeeper._buckets import location_of
from stepkeeper._history import OWN_RECORDS, SinkFunction, UserSpans, named_sinks, run_folder_at
from stepkeeper._loop import BackgroundCall, Batching, Period, Request, StepDriver, UserJob
from stepkeeper.checkpoint import ResultCopier, Retention, check_allocator
from stepkeeper.coordinator import Coordinator, Preempted
from stepkeeper.looper import name_of
from stepkeeper.stats import ScopedAllocatorOptions

from ._attempt import Attempt
from ._launcher import new_counters
from ._limits import time_limit_from_now
from ._probe import scratch_for_run
from ._saved_state import check_state
from ._training import Options, Saving, Training


class Run:
    """A training run that can stop at any moment and resume bit for bit.

    Entering it restores `state` from the newest checkpoint in `directory`. Inside, loop over `steps`, or
    over `epochs` and `batches`, or call `end_step`. With no directory nothing is saved.

        with Run("runs/first", {"model": model, "optimizer": optimizer}) as run:
            for epoch in run.epochs(10):
                for batch in run.batches(loader):
                    run.log(loss=train_step(batch))

    Args:
        directory: the run's folder or its s3://, gs:// or az:// URL, with its checkpoints in `checkpoints/`.
        state: names, and what to save under them. It is restored in place.
        save_every_secs, save_every_steps: a save is due by each of them; None turns one off.
        snapshots: between saves, copy the state to memory now and then, and write the newest copy if the run
            crashes.
        keep: how many of the newest checkpoints stay; None keeps each for good.
        keep_best: a logged metric and "min" or "max". A better value saves, and the best checkpoint stays.
        keep_every: each step that is a multiple of it is saved, and stays for good.
        resume: False refuses a folder that has checkpoints. A step rewinds to it, once.
        time_limit_secs: the run saves and exits with status 75 ahead of it. By default, Slurm's.
        step_timeout_secs: the process exits with status 124 if nothing ends for this long.
        allocator: which jobs' snapshots reuse one buffer.
        progress: True shows a bar and False nothing. By default, a bar on a terminal.
        coord: a coordinator to share with loopers. Leaving the block stops and joins it.
        sinks: each is called with `(step, values)` in the background, once for each step that has logged
            any, whatever the restarts. See `stepkeeper.integrations` for W&B and MLflow.

    Raises:
        Preempted: from a loop, once the state is saved after a signal, the time limit or `stepkeeper stop`.
        CheckpointError: on entering, if the folder is in use, or the state cannot be stored or restored.
        OSError: on entering, if the bucket does not exist, cannot be reached, or refuses the credentials.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        state: MutableMapping[str, Any] | None = None,
        *,
        save_every_secs: Duration | None = 600,
        save_every_steps: int | None = None,
        snapshots: bool = True,
        keep: int | None = 3,
        keep_best: tuple[str, str] | None = None,
        keep_every: int | None = None,
        resume: bool | int = True,
        time_limit_secs: Duration | None = None,
        step_timeout_secs: Duration | None = None,
        allocator: ScopedAllocatorOptions | None = None,
        progress: bool | None = None,
        coord: Coordinator | None = None,
        sinks: Iterable[SinkFunction] = (),
    ) -> None:
        self.state: MutableMapping[str, Any] = {} if state is None else state
        check_state(self.state)
        if directory is None and (self.state or keep_best or keep_every or not isinstance(resume, bool)):
            raise ValueError("state, keep_best, keep_every and resume=<step> need a directory to save in")
        if coord is not None and not isinstance(coord, Coordinator):
            raise TypeError(f"coord must be a stepkeeper Coordinator; got {coord!r}")
        if not isinstance(snapshots, bool):
            raise TypeError(
                f"snapshots must be True or False, since the run finds their interval; got {snapshots!r}"
            )
        self.directory = None if directory is None else location_of(directory)
        self._probe, sinks_by_name = None, named_sinks(sinks)
        if self.directory and (scratch := scratch_for_run(self.directory)):
            (self.directory, self._probe), resume, time_limit_secs = scratch, True, math.inf
            sinks_by_name = {}
        self.coord = Coordinator() if coord is None else coord
        self.stats = self.coord.stats
        self._spans = UserSpans(self.stats)
        self.span = self._spans.span
        folder = saving = None
        if self.directory:
            folder, retention = run_folder_at(self.directory), Retention(keep, keep_best, keep_every)
            check_allocator(allocator)
            saving = Saving(folder.storage, retention, allocator, snapshots)
        save_steps = optional(whole_number, save_every_steps, "save_every_steps", 1)
        self._options = Options(
            folder,
            saving,
            save_every=Period(save_steps, optional(to_seconds, save_every_secs, "save_every_secs")),
            resume=resume if isinstance(resume, bool) else whole_number(resume, "resume", 0),
            time_limit=time_limit_from_now(time_limit_secs),
            has_own_time_limit=time_limit_secs is not None,
            step_timeout_secs=optional(to_seconds, step_timeout_secs, "step_timeout_secs"),
            progress=progress,
            sinks=sinks_by_name,
        )
        self._allocator = allocator
        self._counters = new_counters()
        self._open: Training | None = None
        self._was_entered = False

    @property
    def step(self) -> int:
        """How many steps are finished, those before a resume included."""
        return self._counters.step

    @property
    def epoch(self) -> int:
        """How many epochs are finished, those before a resume included."""
        return self._counters.epoch

    @property
    def batch(self) -> int:
        """How many batches of this epoch are finished, as in `enumerate(run.batches(loader), run.batch)`."""
        return self._open.driver.batch if self._open else 0

    def __enter__(self) -> Self:
        if self._was_entered:
            raise RuntimeError("a Run is entered once; make a new one to resume")
        self._was_entered = True
        warn_of_missing_apis()
        self._attempt = Attempt(self._options, self._counters, self.coord)
        entering = sys._getframe(1)
        while entering.f_back and entering.f_globals.get("__name__") == "contextlib":  # an ExitStack
            entering = entering.f_back
        note_user_module(str(entering.f_globals.get("__name__")))
        try:
            self._open = self._attempt.open(self.state, entering)
            if probe := self._probe:
                note = partial(probe.note_boundary, self._open, self.state)
                self.every(lambda step: note(), steps=1, epochs=1, name="stepkeeper check")
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            self._attempt.close(error, self._refuse_further_calls)
        finally:
            del self._attempt
        # What follows the block might write the program's real results.
        if self._probe and (error is None or isinstance(error, Preempted)):
            raise SystemExit(0)

    def steps(self, total: int | None = None) -> Iterator[int]:
        """Yield `run.step`, `run.step + 1`, ... Each pass of the loop is one step.

        Args:
            total: the loop ends when this many steps are finished, those before a resume included. With
                None it goes on until the run is stopped.
        """
        return self._driver_for_loop().steps(optional(whole_number, total, "total", 0))

    def epochs(self, total: int) -> Iterator[int]:
        """Yield `run.epoch`, `run.epoch + 1`, ... Inside, loop once over `batches` or `steps`.

        Args:
            total: the loop ends when this many epochs are finished, those before a resume included.
        """
        return self._driver_for_loop().epochs(whole_number(total, "total", 0))

    @overload
    def batches[T](
        self, loader: Iterable[T], group: None = None, limit: int | None = None
    ) -> Iterator[T]: ...
    @overload
    def batches[T](self, loader: Iterable[T], group: int, limit: int | None = None) -> Iterator[list[T]]: ...
    def batches[T](
        self, loader: Iterable[T], group: int | None = None, limit: int | None = None
    ) -> Iterator[Any]:
        """Yield the batches of this epoch that are still to come. Each pass of the loop is one step.

        Args:
            loader: any iterable. On a resume, one with a `state_dict` is set to its place, a DataLoader
                skips there by index, and any other is read again up to there.
            group: yield lists of up to this many batches instead, as for gradient accumulation.
            limit: the epoch ends after this many batches, those before a resume included.
        """
        group, limit = optional(whole_number, group, "group", 1), optional(whole_number, limit, "limit", 0)
        driver, batching = self._driver_for_loop(), Batching(loader, group, limit)
        return driver.batches(self._probe.adapt(batching, driver.open_epochs) if self._probe else batching)

    def carry(self, *names: str) -> None:
        """Save variables of the calling function or script with the state. A resume assigns them again.

            lr, best_loss = 20.0, math.inf
            run.carry("lr", "best_loss")

        Args:
            names: of variables that have a value by now, or of attributes, as in "self.best_loss".

        Raises:
            NameError: if there is no such variable.
            UnstorableError: if one holds what a checkpoint cannot.
        """
        _check_variable_names("carry", names)
        if unlisted := self._training.unlisted:
            unlisted.carry(sys._getframe(1), names)

    def ignore(self, *names: str) -> None:
        """Have variables neither saved nor named in the warning, since they are not state.

        Args:
            names: as the warning gives them. An object's name covers its attributes.
        """
        _check_variable_names("ignore", names)
        if unlisted := self._training.unlisted:
            unlisted.findings.ignored.update(names)

    def end_step(self) -> None:
        """The boundary after a step, for a trainer that owns the loop. Jobs, saves and stops happen here."""
        training = self._training
        if training.recorder.is_starting_up:
            # Nothing says where this first step began, so it counts as start-up with the set-up before it.
            training.recorder.end_start_up()
            training.begin_own_loop(sys._getframe(1))
            training.driver.begin_step()
        training.driver.end_step()

    def every[T](
        self,
        job: Callable[[int], T],
        *,
        steps: int | None = None,
        seconds: Duration | None = None,
        epochs: int | None = None,
        then: Callable[[T], object] | None = None,
        name: str | None = None,
        rank: int | None = None,
    ) -> None:
        """Call `job(step)` on the training thread, between steps. With several ranks, all call this alike.

            run.every(lambda step: run.log(accuracy=validate(model)), epochs=1, name="validate")

        Args:
            job: is given the number of finished steps. It may read and change the state.
            steps, seconds, epochs: how often it is due. Given several, it is due by each of them.
            then: is called in the background, one call at a time, on a copy of what `job` returned.
            name: of its records, and of its place in a checkpoint. By default, the function's.
            rank: only this rank runs it, and the others wait.
        """
        training, name = self._training, name or name_of(job)
        context = training.context
        for it in (job,) if then is None else (job, then):
            if not callable(it) or inspect.iscoroutinefunction(it):
                raise TypeError(f"a job and its `then` must be plain functions of one argument; got {it!r}")
        if steps is None and seconds is None and epochs is None:
            raise ValueError(f"say how often {name!r} is due: pass steps=, seconds= or epochs=")
        if rank is not None and whole_number(rank, "rank", 0) >= context.team.size:
            raise ValueError(f"rank must be below the number of ranks, {context.team.size}; got {rank}")
        steps, epochs = optional(whole_number, steps, "steps", 1), optional(whole_number, epochs, "epochs", 1)
        period = Period(steps, optional(to_seconds, seconds, "seconds"), epochs, rank)
        name = self._free_name(name, is_chosen=name != name_of(job))
        self._spans.reserve(name)
        training.recorder.ledger.add_job(name)
        background = then and BackgroundCall(name, then, ResultCopier(name, self._allocator), context)
        added = UserJob(name, period, context, job, background)
        training.boundary.add(added)
        if added.owed and training.resumed and not training.resumed["looped"]:
            training.driver.catch_up()

    def save(self) -> None:
        """Save at a coming boundary. Safe from any thread."""
        if self.directory is None:
            raise RuntimeError("this Run has no directory to save in")
        self._training.context.request(Request.SAVE)

    def request_stop(self) -> None:
        """Save and end the loops at a coming boundary. The run goes on when it is restarted."""
        self.coord.request_stop()

    def finish(self) -> None:
        """End the loops for good: a restart stays ended.

        From the training thread it ends them after this step, so every rank must call it. From another
        thread it takes effect at a coming boundary.
        """
        self._training.context.request(Request.FINISH)

    def should_stop(self) -> bool:
        """Whether the run is ending. With several ranks, all get the same answer at the same step."""
        training = self._open
        return training.shutdown.tell_program() if training else self.coord.should_stop()

    def log(self, values: Mapping[str, Any] | None = None, /, **scalars: Any) -> None:
        """Record metrics for `run.step`, as in `run.log(loss=loss)`. Never waits for a device.

        Args:
            values: metrics by name, for names that cannot be keywords.
            scalars: numbers, or arrays and tensors that hold one.
        """
        training = self._training
        if values is not None:
            if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
                usage = 'log takes names, as in log(loss=x) or log({"loss": x})'
                raise TypeError(f"{usage}; got {values!r:.80}")
            scalars = {**values, **scalars}
        training.recorder.metrics.log(scalars)
        if (best := training.best) and best.name in scalars:
            best.note(scalars[best.name])

    @property
    def _training(self) -> Training:
        if self._open is None:
            raise RuntimeError("this works only inside `with Run(...) as run:`")
        return self._open

    def _refuse_further_calls(self) -> None:
        self._open = None

    def _driver_for_loop(self) -> StepDriver:
        """Start-up lasts until the first loop."""
        training = self._training
        if training.recorder.is_starting_up:
            training.recorder.end_start_up()
            training.recorder.measure_rate()
        return training.driver

    def _free_name(self, name: str, is_chosen: bool) -> str:
        taken = {*self._training.boundary.jobs.users, *OWN_RECORDS}
        if name in taken and is_chosen:
            raise ValueError(f"the name {name!r} is taken, by another job or by the run itself")
        numbered = (f"{name}-{number}" for number in itertools.count(2))
        return next(each for each in itertools.chain([name], numbered) if each not in taken)


def _check_variable_names(method: str, names: tuple[Any, ...]) -> None:
    for name in names:
        if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
            raise TypeError(
                f'{method} takes the names of variables, as in {method}("lr", "self.best"); got {name!r:.80}'
            )
