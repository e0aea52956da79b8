"""How fast a run is going."""

from collections import deque

_RATE_WINDOW_SECS = 30.0


class Rate:
    """Steps per second of wall time, lately. Steps before a resume and its start-up play no part."""

    def __init__(self) -> None:
        self._changes: deque[tuple[float, int]] = deque()

    def note(self, now: float, step: int) -> float | None:
        changes = self._changes
        if not changes or step != changes[-1][1]:
            changes.append((now, step))
        while len(changes) > 5 and changes[1][0] < now - _RATE_WINDOW_SECS:
            changes.popleft()
        (start, first_step), (end, last_step) = changes[0], changes[-1]
        if last_step <= first_step or end <= start:
            return None
        # A step that is overdue slows the rate; one that is merely under way does not.
        usual_secs = (end - start) / (len(changes) - 1)
        return (last_step - first_step) / (max(end, now - usual_secs) - start)
