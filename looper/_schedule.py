"""When a tick is due, and the record that it leaves."""

from collections.abc import Callable
from time import monotonic_ns

from stepkeeper._base import nanoseconds
from stepkeeper.stats import Series


class Schedule:
    """A fixed rate on any whole-numbered axis: nanoseconds, steps or epochs.

    It reads no clock; its driver says where it is. With an interval of 0, a tick is always due.
    """

    __slots__ = ("due", "interval")

    def __init__(self, interval: int, first: int) -> None:
        self.interval = interval
        self.due = first

    @classmethod
    def after(cls, interval: int, position: int) -> Schedule:
        """Due at each multiple of `interval` past `position`."""
        return cls(interval, (position // interval + 1) * interval)

    @classmethod
    def every(cls, secs: float, now: int) -> Schedule:
        """Due every `secs` from `now` on, which is in nanoseconds."""
        return cls(nanoseconds(secs), now + nanoseconds(secs))

    def bring_forward(self, latest: int) -> None:
        self.due = min(self.due, latest)

    def postpone(self, earliest: int) -> None:
        self.due = max(self.due, earliest)

    def advance(self, now: int) -> int:
        """Move past a tick that ended at `now`, and return how many due ticks that skips."""
        if not self.interval:
            self.due = now
            return 0
        missed = max(now - self.due, 0) // self.interval
        self.due += (missed + 1) * self.interval
        return missed


class SlowingSchedule(Schedule):
    """For upkeep that is frequent at first, so that a short run is seen as well as a long one.

    The pause after a tick is `first_secs` plus `growth` times the schedule's age, up to `longest_secs`.
    """

    def __init__(self, now: int, first_secs: float, longest_secs: float, growth: float) -> None:
        self._start, self._first, self._growth = now, nanoseconds(first_secs), growth
        super().__init__(nanoseconds(longest_secs), first=now + self._first)

    def advance(self, now: int) -> int:
        self.due = now + min(self._first + int((now - self._start) * self._growth), self.interval)
        return 0


class Tick:
    """A context manager that records its block, and moves `timer` past it."""

    __slots__ = ("_is_clean", "_start", "last_ns", "nbytes", "series", "timer")

    def __init__(self, series: Series, timer: Schedule | None, is_clean: Callable[[Exception], bool]) -> None:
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
