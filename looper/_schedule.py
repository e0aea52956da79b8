"""When a tick is due."""


class Schedule:
    """A fixed rate on any whole-numbered axis: nanoseconds, steps or epochs.

    It reads no clock; its driver says where it is. With an interval of 0, a tick is always due.
    """

    __slots__ = ("due", "interval")

    def __init__(self, interval: int, first: int) -> None:
        self.interval = interval
        self.due = first

    @classmethod
    def after(cls, interval: int, position: int) -> "Schedule":
        """Due at each multiple of `interval` past `position`."""
        return cls(interval, (position // interval + 1) * interval)

    def advance(self, now: int) -> int:
        """Move past a tick that ended at `now`, and return how many due ticks that skips."""
        if not self.interval:
            self.due = now
            return 0
        missed = max(now - self.due, 0) // self.interval
        self.due += (missed + 1) * self.interval
        return missed
