"""`Run`: the front door to checkpoints, jobs, signals and stats for a loop that stays the user's."""

import inspect
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any, Self, TypeVar, overload

from stepkeeper._base._durations import Duration
from stepkeeper._base._durations import seconds as to_seconds
from stepkeeper._frameworks.torch._team import current_team
from stepkeeper._history._spans import OWN_RECORDS, UserSpans
from stepkeeper._loop._counters import StepCounters
from stepkeeper._loop._driver import StepDriver
from stepkeeper._loop._job import BackgroundCall, Period, UserJob, whole_number
from stepkeeper._run._attempt import Attempt
from stepkeeper._run._limits import slurm_time_left
from stepkeeper._run._observer import Observer
from stepkeeper.checkpoint import Checkpointer
from stepkeeper.checkpoint._format._manifest import RUN_STATE_NAME
from stepkeeper.checkpoint._snapshot._result_copy import ResultCopier
from stepkeeper.checkpoint._state._encode import check_names
from stepkeeper.checkpoint._storage._location import RUN_SUBFOLDER
from stepkeeper.coordinator import Coordinator
from stepkeeper.coordinator._signals import DeferredSignals
from stepkeeper.looper._looper import name_of
from stepkeeper.stats import ScopedAllocatorOptions

T = TypeVar("T")


class Run:
    """A training run that can stop at any moment and resume bit for bit.

    Entering it restores `state` from the newest checkpoint in `directory`. Inside, loop over `steps`, or
    over `epochs` and `batches`, or call `end_step`. With no directory nothing is saved.

    Args:
        directory: the run's folder, with its checkpoints in `checkpoints/`.
        state: names, and what to save under them. It is restored in place.
        save_every_secs, save_every_steps: a save is due by each of them; None turns one off.
        keep: how many of the newest checkpoints stay; None keeps each for good.
        keep_best: a logged metric and "min" or "max". A better value saves, and the best checkpoint stays.
        keep_every: each step that is a multiple of it is saved, and stays for good.
        resume: False refuses a folder that has checkpoints. A step rewinds to it, once.
        time_limit_secs: the run saves and exits with status 75 ahead of it. By default, Slurm's.
        step_timeout_secs: the process exits with status 124 if nothing ends for this long.
        allocator: which jobs' snapshots reuse one buffer.
        progress: True shows a bar and False nothing. By default, a bar on a terminal.
        coord: a coordinator to share with loopers. Leaving the block stops and joins it.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        state: MutableMapping[str, Any] | None = None,
        *,
        save_every_secs: Duration | None = 600,
        save_every_steps: int | None = None,
        keep: int | None = 3,
        keep_best: tuple[str, str] | None = None,
        keep_every: int | None = None,
        resume: bool | int = True,
        time_limit_secs: Duration | None = None,
        step_timeout_secs: Duration | None = None,
        allocator: ScopedAllocatorOptions | None = None,
        progress: bool | None = None,
        coord: Coordinator | None = None,
    ) -> None:
        self.state: MutableMapping[str, Any] = {} if state is None else state
        check_names(self.state)
        if RUN_STATE_NAME in self.state:
            raise ValueError(f"the name {RUN_STATE_NAME!r} holds the run's own state; choose another")
        if directory is None and (self.state or keep_best or keep_every or not isinstance(resume, bool)):
            raise ValueError(
                "state, keep_best, keep_every and resume=<step> need a directory for checkpoints"
            )
        if coord is not None and not isinstance(coord, Coordinator):
            raise TypeError(f"coord must be a stepkeeper Coordinator; got {coord!r}")
        self.directory = None if directory is None else Path(directory).expanduser().absolute()
        self.coord = Coordinator() if coord is None else coord
        self.stats = self.coord.stats
        self._spans = UserSpans(self.stats)
        self.span = self._spans.span
        self._checkpointer = None
        if self.directory:
            self._checkpointer = Checkpointer(
                self.directory / RUN_SUBFOLDER,
                keep=keep,
                keep_best=keep_best,
                keep_every=keep_every,
                allocator=allocator,
            )
        self._save_every = Period(save_every_steps, save_every_secs, None, prefix="save_every_")
        self._resume = resume if isinstance(resume, bool) else whole_number(resume, "resume", 0)
        self._limit_secs = (
            slurm_time_left() if time_limit_secs is None else to_seconds(time_limit_secs, "time_limit_secs")
        )
        self._limit_is_slurms = time_limit_secs is None
        self._created = time.monotonic()
        self._timeout_secs = (
            None if step_timeout_secs is None else to_seconds(step_timeout_secs, "step_timeout_secs")
        )
        self._allocator = allocator
        self._progress = progress
        self._counters = StepCounters()
        self._open: Attempt | None = None
        self._used = False

    @property
    def step(self) -> int:
        """How many steps are finished, those before a resume included."""
        return self._counters.step

    @property
    def epoch(self) -> int:
        """How many epochs are finished, those before a resume included."""
        return self._counters.epoch

    def __enter__(self) -> Self:
        if self._used:
            raise RuntimeError("a Run is entered once; make a new one to resume")
        self._used = True
        attempt = Attempt(self._counters, self.coord, current_team(), self.state, self._checkpointer)
        self._observer = Observer(attempt, self.directory, self._progress)
        try:
            attempt.stop_on_signals()
            self._observer.before_restore()
            attempt.open(self._resume, self._save_every)
            self._observer.after_restore()
            if self._limit_secs is not None:
                attempt.keep_time_limit(
                    self._created + self._limit_secs, self._limit_secs, self._limit_is_slurms
                )
            if self._timeout_secs is not None:
                attempt.keep_watch(self._timeout_secs)
        except BaseException as error:
            self._close(attempt, error)
            raise
        self._open = attempt
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._close(self._attempt, error)

    def steps(self, total: int | None = None) -> Iterator[int]:
        """Yield `run.step`, `run.step + 1`, ... below `total`, or for ever."""
        return self._looping().steps(None if total is None else whole_number(total, "total", 0))

    def epochs(self, total: int) -> Iterator[int]:
        """Yield `run.epoch`, `run.epoch + 1`, ... below `total`."""
        return self._looping().epochs(whole_number(total, "total", 0))

    @overload
    def batches(self, loader: Iterable[T], group: None = None) -> Iterator[T]: ...
    @overload
    def batches(self, loader: Iterable[T], group: int) -> Iterator[list[T]]: ...
    def batches(self, loader: Iterable[T], group: int | None = None) -> Iterator[Any]:
        """Yield the batches of this epoch that are still to come, each a step; or lists of up to `group`."""
        return self._looping().batches(loader, None if group is None else whole_number(group, "group", 1))

    def end_step(self) -> None:
        """The boundary after a step, for a trainer that owns the loop."""
        driver = self._attempt.driver
        if not self._observer.has_begun:
            self._observer.note_first_end_step()
        driver.end_step()

    def every(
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
        """Call `job(step)` between steps, and `then` in the background on a snapshot of what it returns."""
        attempt, name = self._attempt, name or name_of(job)
        for function in (job,) if then is None else (job, then):
            if not callable(function) or inspect.iscoroutinefunction(function):
                raise TypeError(
                    f"a job and its `then` must be plain functions of one argument; got {function!r}"
                )
        if steps is None and seconds is None and epochs is None:
            raise ValueError(f"say how often {name!r} is due: pass steps=, seconds= or epochs=")
        if rank is not None and whole_number(rank, "rank", 0) >= attempt.team.size:
            raise ValueError(f"rank must be below the number of ranks, {attempt.team.size}; got {rank}")
        name = self._free_name(name, is_chosen=name != name_of(job))
        self._spans.reserve(name)
        self._observer.note_job(name)
        then_call = then and BackgroundCall(
            name, then, ResultCopier(name, self._allocator), self._counters, self.coord
        )
        work = job if rank in (None, attempt.team.rank) else None
        added = UserJob(name, Period(steps, seconds, epochs), self._counters, self.coord, work, then_call)
        attempt.boundary.add(added, rank)
        if added.owed and attempt.resumed and not attempt.resumed["looped"]:
            attempt.driver.catch_up()

    def save(self) -> None:
        """Save at a coming boundary. Safe from any thread."""
        if self.directory is None:
            raise RuntimeError("this Run has no directory to save in")
        self._attempt.boundary.request_save()

    def request_stop(self) -> None:
        """Save and end the loops at a coming boundary. The run goes on when it is restarted."""
        self.coord.request_stop()

    def finish(self) -> None:
        """End the loops after this step, for good: a restart stays ended."""
        self._attempt.boundary.finish()

    def should_stop(self) -> bool:
        """Whether the run is ending. With several ranks, all get the same answer at the same step."""
        attempt = self._open
        if attempt is None:
            return self.coord.should_stop()
        boundary = attempt.boundary
        ending = boundary.reason is not None or boundary.finished or boundary.must_finish
        ending |= boundary.is_alone and self.coord.should_stop()
        boundary.told_to_stop |= ending
        return ending

    def log(self, values: Mapping[str, Any] | None = None, /, **scalars: Any) -> None:
        """Record numbers, or arrays and tensors that hold one, for `run.step`. Never waits for a device."""
        saver = self._attempt.saver
        if values is not None:
            if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
                raise TypeError(
                    f'log takes names, as in log(loss=x) or log({{"loss": x}}); got {values!r:.80}'
                )
            scalars = {**values, **scalars}
        self._observer.metrics.log(scalars)
        if saver and saver.best_name in scalars:
            saver.note_metric(scalars[saver.best_name])

    @property
    def _attempt(self) -> Attempt:
        if self._open is None:
            raise RuntimeError("this works only inside `with Run(...) as run:`")
        return self._open

    def _looping(self) -> StepDriver:
        driver = self._attempt.driver
        self._observer.note_loop()
        return driver

    def _close(self, attempt: Attempt, error: BaseException | None) -> None:
        # Once one rank has exited, a launcher signals the others, which may not have written their ending.
        late = DeferredSignals(self.coord._listener)
        try:
            attempt.close(error)
        except BaseException as raised:
            error = raised
            raise
        finally:
            self._open = None
            try:
                self._observer.close(error)
            finally:
                late.close()
        if error is None and late.interruption and not attempt.nesting.must_run_on:
            raise late.interruption

    def _free_name(self, name: str, is_chosen: bool) -> str:
        taken = {*self._attempt.boundary.jobs, *OWN_RECORDS}
        if name in taken and is_chosen:
            raise ValueError(f"the name {name!r} is taken, by another job or by the run itself")
        return next(
            each for each in (name, *(f"{name}-{n}" for n in range(2, len(taken) + 3))) if each not in taken
        )
