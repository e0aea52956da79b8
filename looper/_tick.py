"""One recorded run of a looper's target or of a job."""

from collections.abc import Callable
from time import monotonic_ns

from stepkeeper.looper._schedule import Schedule
from stepkeeper.stats import Series


class Tick:
    """A context manager that records its block, and moves `timer` past it."""

    __slots__ = ("_is_clean", "_start", "last_ns", "nbytes", "series", "timer")

    def __init__(
        self, series: Series, timer: Schedule | None, is_clean: Callable[[BaseException], bool]
    ) -> None:
        self.series = series
        self.timer = timer
        self.nbytes = 0  # set inside the block, to show in the record
        self.last_ns: int | None = None
        self._is_clean = is_clean

    def __enter__(self) -> None:
        self.nbytes = 0
        self._start = monotonic_ns()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        end = monotonic_ns()
        due = missed = 0
        if self.timer and self.timer.due <= end:
            due = min(self.timer.due, self._start)
            missed = self.timer.advance(end)
        self.last_ns = end - self._start
        failed = isinstance(error, Exception) and not self._is_clean(error)
        self.series.record(self._start, end, due=due, failed=failed, missed=missed, nbytes=self.nbytes)
