"""A job's `then`, which works on a copy of the job's result while training goes on."""

import logging
from collections.abc import Callable
from typing import Any

from stepkeeper._base import Latch, Thread, log
from stepkeeper._loop._context import RunContext
from stepkeeper.checkpoint import ResultCopier
from stepkeeper.coordinator import report_error
from stepkeeper.stats import ScopedAllocatorOptions

# A `then` is named once it has held things up for this long, or twice as long as its last call took.
OVERDUE_SECS = 10.0
# A run that is being ended waits this long for one, or again twice its last call. Launchers allow 30 s.
LAST_CALL_SECS = 20.0
_SILENT_WAIT_SECS = 1.0  # of those, before it says what it waits for


class BackgroundCall:
    """Calls `then` on a thread, one call at a time."""

    def __init__(
        self,
        job: str,
        then: Callable[[Any], object],
        allocator: ScopedAllocatorOptions | None,
        context: RunContext,
    ) -> None:
        self._job, self._then, self._context = job, then, context
        self._copy = ResultCopier(job, allocator)
        self._tick = context.tick(f"{job}/then")
        context.stats.series(job).name_allocator(self._copy.allocator_name)
        self.done = Latch()
        self.done.set()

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
                report_error(self._context.coord, error, "job failed in the background", job=self._job)
            finally:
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
            log(logging.WARNING, f"the `then` of job {self._job!r} has held up the run for {secs:.0f} s")

    def wait_at_exit(self, waited_secs: float) -> None:
        """Give the last call a bounded time, of which the other jobs have used `waited_secs`."""
        secs = self._allowance_secs(LAST_CALL_SECS) - waited_secs
        if not self.done.wait(min(secs, _SILENT_WAIT_SECS)) and secs > _SILENT_WAIT_SECS:
            log(logging.WARNING, f"waiting up to {secs:.0f} s for the `then` of job {self._job!r}")
            self.done.wait(secs - _SILENT_WAIT_SECS)
        if not self.done.is_set:
            log(logging.ERROR, f"the `then` of job {self._job!r} has not returned, and is left unfinished")

    def _allowance_secs(self, least_secs: float) -> float:
        return max(least_secs, 2 * (self._tick.last_ns or 0) / 1e9)
