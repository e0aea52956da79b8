"""Work that runs on the training thread between steps."""

from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from stepkeeper._base import Duration, to_seconds, whole_number
from stepkeeper._loop._background_call import BackgroundCall
from stepkeeper._loop._context import RunContext
from stepkeeper._loop._place import IN_TRAINING, Place
from stepkeeper._loop._proposal import RankProposal
from stepkeeper.looper import Schedule

WAIT = "/wait"  # after a job's name, for the time that it waits for its own background work


class Period:
    """How often a job is due. Given several measures, it is due by each of them."""

    def __init__(
        self, steps: int | None, seconds: Duration | None, epochs: int | None, prefix: str = ""
    ) -> None:
        self.steps = None if steps is None else whole_number(steps, f"{prefix}steps", 1)
        self.epochs = None if epochs is None else whole_number(epochs, "epochs", 1)
        name = f"{prefix}secs" if prefix else "seconds"
        self.secs = None if seconds is None else to_seconds(seconds, name)


class Job:
    """When a job is due, and its tick.

    Due by a count, it is `owed`, and every rank knows so by itself. Due by time, it is `late` once the
    ranks have agreed on that, and stays so while it is `put_off`.
    """

    def __init__(self, name: str, period: Period, context: RunContext, milestones: int | None = None) -> None:
        """`milestones` is a second number of steps at whose multiples it is due."""
        self.name, self.period = name, period
        self._counters = counters = context.counters
        self.by_steps = [
            Schedule.after(steps, counters.step) for steps in (period.steps, milestones) if steps
        ]
        self._by_epochs = [Schedule.after(period.epochs, counters.epoch)] if period.epochs else []
        self.timer = None if period.secs is None else Schedule.every(period.secs, monotonic_ns())
        self.tick = context.tick(name, self.timer)
        self.waits = context.tick(name + WAIT)
        self.owed = self.late = False
        self.put_off = False  # because it was busy on some rank
        self._was_busy_here = False

    def is_busy(self) -> bool:
        """Whether the background work of its last run is still going on."""
        return False

    def is_ready(self, place: Place) -> bool:
        return self.owed or (self.late and not self.put_off and place in IN_TRAINING)

    def owe(self) -> None:
        self.owed = True

    def note_meeting(self, agreed: RankProposal, own: RankProposal) -> None:
        if self.name in agreed.late:
            self.late = True
        self.note_busy(agreed, own)

    def note_busy(self, agreed: RankProposal, own: RankProposal) -> None:
        self.put_off, self._was_busy_here = self.name in agreed.busy, self.name in own.busy

    def count(self) -> bool:
        """Become owed if a count has come due, and return whether all ranks know that it is to run."""
        counters = self._counters
        for schedules, position in ((self.by_steps, counters.step), (self._by_epochs, counters.epoch)):
            for schedule in schedules:
                if position >= schedule.due:
                    schedule.advance(position)
                    self.owed = True
        return self.owed or (self.late and not self.put_off)

    def is_due_by_time(self, now: int) -> bool:
        if self.late:
            return self._was_busy_here and not self.is_busy()
        return self.timer is not None and now >= self.timer.due

    def begin(self) -> None:
        if self.late and self.timer:
            self.timer.bring_forward(monotonic_ns())  # another rank's clock may have been first
        self.owed = self.late = False

    def pass_over(self) -> None:
        """After `begin`, in place of the tick: there is nothing to do this time."""
        if self.timer and self.timer.due <= (now := monotonic_ns()):
            self.timer.advance(now)


class UserJob(Job):
    """A job given to `Run.every`."""

    def __init__(
        self,
        name: str,
        period: Period,
        context: RunContext,
        work: Callable[[int], Any],
        then: BackgroundCall | None = None,
        rank: int | None = None,
    ) -> None:
        super().__init__(name, period, context)
        self._work = work if rank in (None, context.team.rank) else None
        self.then = then
        self.signature = f"{name}({period.steps}, {period.secs}, {period.epochs}, {rank})"

    def is_busy(self) -> bool:
        return self.then is not None and not self.then.done.is_set

    def run(self) -> None:
        self.begin()
        if self._work is None:
            self.tick.last_ns = 0
            return self.pass_over()
        with self.tick:
            value = self._work(self._counters.step)
            if self.then:
                self.tick.nbytes = self.then.start(value)
