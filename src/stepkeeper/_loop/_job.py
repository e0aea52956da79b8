"""Work that runs on the training thread between steps, and its `then` in the background."""

from collections.abc import Callable
from time import monotonic_ns
from typing import Any, NamedTuple

from stepkeeper._base import Latch, Thread, log
from stepkeeper.checkpoint import ResultCopier
from stepkeeper.coordinator import report_error
from stepkeeper.looper import Schedule

from ._context import RunContext
from ._proposal import IN_TRAINING, Place, RankProposal, Request

WAIT = "/wait"  # after a job's name, for the time that it waits for its own background work

# A `then` is named once it has held things up for this long, or twice as long as its last call took.
OVERDUE_SECS = 10.0
# A run that is being ended waits this long for one, or again twice its last call. Launchers allow 30 s.
LAST_CALL_SECS = 20.0
_SILENT_WAIT_SECS = 1.0  # of that wait, before the run says what it waits for


_Work = Callable[[Any], object]  # a job, or its `then`


class Period(NamedTuple):
    """How often a job is due. Given several measures, it is due by each of them."""

    steps: int | None
    secs: float | None
    epochs: int | None = None
    rank: int | None = None  # the only one that runs it


class Job:
    """When a job is due, and its tick.

    Due by a count, it is `owed`, and every rank knows so by itself. Due by time, it is `late` once the
    ranks have agreed on that, and stays so while it is `put_off`.
    """

    def __init__(self, name: str, period: Period, context: RunContext, milestones: int | None = None) -> None:
        """`milestones` is a second number of steps at whose multiples it is due."""
        self.name = name
        self._counters = counters = context.counters
        self.by_steps = [Schedule.after(each, counters.step) for each in (period.steps, milestones) if each]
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

    def close(self) -> None:
        """Let go of the user's objects."""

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
        return (timer := self.timer) is not None and now >= timer.due

    def begin(self) -> None:
        if self.late and self.timer:
            self.timer.bring_forward(monotonic_ns())  # another rank's clock may have been first
        self.owed = self.late = False

    def pass_over(self) -> None:
        """After `begin`, in place of the tick: there is nothing to do this time."""
        if self.timer and self.timer.due <= (now := monotonic_ns()):
            self.timer.advance(now)


class BackgroundCall:
    """Calls `then` on a thread, one call at a time."""

    def __init__(self, job: str, then: _Work, copy: ResultCopier, context: RunContext) -> None:
        self._job, self._then, self._copy, self._context = job, then, copy, context
        self._tick = context.tick(f"{job}/then")
        context.stats.series(job).name_allocator(self._copy.allocator_name)
        self.done = Latch(is_set=True)
        self.step = 0  # of the last call

    def start(self, value: Any) -> int:
        """Return the bytes copied."""
        snapshot, nbytes = self._copy(value)
        pending, done, self.step = [snapshot], Latch(), self._context.counters.step

        def call() -> None:
            try:
                with self._tick:
                    self._copy.wait()
                    self._then(pending.pop())
            except BaseException as error:
                report_error(self._context.coord, error, "job failed in the background", job=self._job)
            finally:
                self._context.finished_thens[self._job] = self.step
                done.set()
                self._context.counters.alert()  # a job that was put off may go now

        Thread(call, name=f"{self._job}/then").start()
        self.done = done
        return nbytes

    def wait(self, until_overdue: bool) -> None:
        """Wait for the last call, or for the alarm."""
        alarm = self._context.team.alarm
        secs = self._allowance_secs(OVERDUE_SECS) if until_overdue else None
        # It waits a moment even after an alarm, since a nested run goes on through one.
        if not (self.done.wait(0.01) or self.done.wait(secs, alarm) or alarm.is_set):
            log.warning(f"the `then` of job {self._job!r} has held up the run for {secs:.0f} s")

    def wait_at_exit(self, waited_secs: float) -> None:
        """Give the last call a bounded time, of which the other jobs have used `waited_secs`."""
        secs = self._allowance_secs(LAST_CALL_SECS) - waited_secs
        if not self.done.wait(min(secs, _SILENT_WAIT_SECS)) and secs > _SILENT_WAIT_SECS:
            log.warning(f"waiting up to {secs:.0f} s for the `then` of job {self._job!r}")
            self.done.wait(secs - _SILENT_WAIT_SECS)
        if not self.done.is_set:
            log.error(f"the `then` of job {self._job!r} has not returned, and is left unfinished")

    def _allowance_secs(self, least_secs: float) -> float:
        return max(least_secs, 2 * (self._tick.last_ns or 0) / 1e9)


class UserJob(Job):
    """A job given to `Run.every`."""

    def __init__(
        self, name: str, period: Period, context: RunContext, work: _Work, then: BackgroundCall | None = None
    ) -> None:
        super().__init__(name, period, context)
        self.work = work if period.rank in (None, context.team.rank) else None
        self.then = then
        self.signature = f"{name}{tuple(period)}"

    def is_busy(self) -> bool:
        return self.then is not None and not self.then.done.is_set

    def close(self) -> None:
        self.work = self.then = None

    def run(self) -> None:
        self.begin()
        if self.work is None:
            self.tick.last_ns = 0
            return self.pass_over()
        with self.tick:
            value = self.work(self._counters.step)
            if self.then:
                self.tick.nbytes = self.then.start(value)


class SaveRequest(UserJob):
    """For a trainer that saves by itself: `ask` is called where a checkpoint of ours would be taken."""

    def __init__(self, every_secs: float | None, context: RunContext, ask: _Work) -> None:
        super().__init__("checkpoint/request", Period(None, every_secs), context, ask)

    def note_meeting(self, agreed: RankProposal, own: RankProposal) -> None:
        super().note_meeting(agreed, own)
        if Request.SAVE in agreed.requests:
            self.owe()
