"""Work that runs on the training thread between steps."""

import logging
from collections.abc import Callable
from time import monotonic_ns
from typing import Any, Protocol

from stepkeeper._base._durations import Duration, nanoseconds
from stepkeeper._base._durations import seconds as to_seconds
from stepkeeper._base._latch import Latch
from stepkeeper._base._log import log
from stepkeeper._base._threads import Thread
from stepkeeper._loop._counters import StepCounters
from stepkeeper.coordinator import Coordinator
from stepkeeper.looper._schedule import Schedule
from stepkeeper.looper._tick import Tick

WAIT = "/wait"  # after a job's name, for the time that it waits for its own background work

# Work that took this long last time may outlast a grace period next time.
SLOW_NS = 10**9

# A `then` is named once it has held things up for this long, or twice as long as its last call took.
OVERDUE_SECS = 10.0
# A run that is being ended waits this long for one, or again twice its last call. Launchers allow 30 s.
LAST_CALL_SECS = 20.0
_SILENT_WAIT_SECS = 1.0  # of those, before it says what it waits for


def whole_number(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number; got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be {least} or more; got {value!r}")
    return int(value)


class Period:
    """How often a job is due. Given several measures, it is due by each of them."""

    def __init__(
        self, steps: int | None, seconds: Duration | None, epochs: int | None, prefix: str = ""
    ) -> None:
        self.steps = None if steps is None else whole_number(steps, f"{prefix}steps", 1)
        self.epochs = None if epochs is None else whole_number(epochs, "epochs", 1)
        name = f"{prefix}secs" if prefix else "seconds"
        self.nanoseconds = None if seconds is None else nanoseconds(to_seconds(seconds, name))


class Job:
    """When a job is due, and its tick.

    Due by a count, it is `owed`, and every rank knows so by itself. Due by time, it is `late` once the
    ranks have agreed on that, and stays so while it is put off.
    """

    def __init__(
        self,
        name: str,
        period: Period,
        counters: StepCounters,
        coord: Coordinator,
        busy: Callable[[], bool],
        milestones: int | None = None,
    ) -> None:
        """`milestones` is a second number of steps at whose multiples it is due."""
        self.name = name
        self.period = period
        self.is_busy = busy
        self.by_steps = [
            Schedule.after(steps, counters.step) for steps in (period.steps, milestones) if steps
        ]
        self._by_epochs = [Schedule.after(period.epochs, counters.epoch)] if period.epochs else []
        interval = period.nanoseconds
        self.timer = None if interval is None else Schedule(interval, first=monotonic_ns() + interval)
        self.tick = Tick(coord.stats.series(name), self.timer, coord._is_clean)
        self.waits = Tick(coord.stats.series(name + WAIT), None, coord._is_clean)
        self.owed = False
        self.late = False
        self.put_off = False  # because it was busy on some rank
        self.was_busy = False  # on this one

    def count(self, counters: StepCounters) -> bool:
        """Become owed if a count has come due, and return whether all ranks know that it is to run."""
        for schedules, position in ((self.by_steps, counters.step), (self._by_epochs, counters.epoch)):
            for schedule in schedules:
                if position >= schedule.due:
                    schedule.advance(position)
                    self.owed = True
        return self.owed or (self.late and not self.put_off)

    def is_due_by_time(self, now: int) -> bool:
        if self.late:
            return self.was_busy and not self.is_busy()
        return self.timer is not None and now >= self.timer.due

    def begin(self) -> None:
        if self.late and self.timer:
            self.timer.due = min(self.timer.due, monotonic_ns())  # another rank's clock may have been first
        self.owed = self.late = False

    def pass_over(self) -> None:
        """After `begin`, in place of the tick: there is nothing to do this time."""
        if self.timer and self.timer.due <= (now := monotonic_ns()):
            self.timer.advance(now)


class Copier(Protocol):
    allocator_name: str

    def __call__(self, value: Any) -> tuple[Any, int]:
        """A snapshot of `value`, and its size in bytes."""

    def wait(self) -> None:
        """Block until the last snapshot has arrived from the GPUs."""


class BackgroundCall:
    """A job's `then`: called in the background on a snapshot of what the job returned, one call at a time."""

    def __init__(
        self,
        name: str,
        then: Callable[[Any], object],
        copy: Copier,
        counters: StepCounters,
        coord: Coordinator,
    ) -> None:
        self._name, self._then, self._copy, self._counters, self._coord = name, then, copy, counters, coord
        self._tick = Tick(coord.stats.series(f"{name}/then"), None, coord._is_clean)
        coord.stats.series(name).allocator = copy.allocator_name
        self.done = Latch()
        self.done.set()

    def allowance_secs(self, least_secs: float) -> float:
        return max(least_secs, 2 * (self._tick.last_ns or 0) / 1e9)

    def start(self, value: Any) -> int:
        """Return the bytes copied."""
        snapshot, nbytes = self._copy(value)
        pending, done = [snapshot], Latch()

        def call() -> None:
            try:
                with self._tick:
                    self._copy.wait()
                    self._then(pending.pop())
            except BaseException as error:
                self._coord._report(error, "job failed in the background", job=self._name)
            finally:
                done.set()
                self._counters.alert()  # a job that was put off may go now

        Thread(call, name=f"{self._name}/then").start()
        self.done = done
        return nbytes


class UserJob(Job):
    """A job given to `Run.every`."""

    def __init__(
        self,
        name: str,
        period: Period,
        counters: StepCounters,
        coord: Coordinator,
        work: Callable[[int], Any] | None,
        then_call: BackgroundCall | None,
    ) -> None:
        super().__init__(
            name, period, counters, coord, lambda: then_call is not None and not then_call.done.is_set
        )
        self._work = work  # None on a rank that the job is not for
        self._then_call = then_call

    def wait(self, alarm: Latch, is_named: bool) -> None:
        """Wait for the last `then` or the `alarm`. Unless it `is_named` already, only until it is overdue."""
        if not self._then_call or self._then_call.done.is_set:
            return
        secs = None if is_named else self._then_call.allowance_secs(OVERDUE_SECS)
        with self.waits:
            # A moment even after an alarm, since a nested run goes on through one.
            has_ended = self._then_call.done.wait(0.01) or self._then_call.done.wait(secs, alarm)
        if not (has_ended or alarm.is_set):
            log(logging.WARNING, f"the `then` of job {self.name!r} has held up the run for {secs:.0f} s")

    def wait_at_exit(self, waited_secs: float) -> None:
        """Give the last `then` a bounded time, of which the other jobs have used `waited_secs`."""
        if not self._then_call:
            return
        secs = self._then_call.allowance_secs(LAST_CALL_SECS) - waited_secs
        if not self._then_call.done.wait(min(secs, _SILENT_WAIT_SECS)) and secs > _SILENT_WAIT_SECS:
            log(logging.WARNING, f"waiting up to {secs:.0f} s for the `then` of job {self.name!r}")
            self._then_call.done.wait(secs - _SILENT_WAIT_SECS)
        if not self._then_call.done.is_set:
            log(logging.ERROR, f"the `then` of job {self.name!r} has not returned, and is left unfinished")

    def close(self) -> None:
        self._work = self._then_call = None

    def run(self, step: int) -> None:
        self.begin()
        if self._work is None:
            self.tick.last_ns = 0
            return self.pass_over()
        with self.tick:
            value = self._work(step)
            if self._then_call:
                self.tick.nbytes = self._then_call.start(value)
