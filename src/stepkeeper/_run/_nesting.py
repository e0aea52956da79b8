"""A run that is opened inside a step of another, as a probe or one trial of a search is.

The outer run can save only once its step has ended, so what is meant for both must not end that step.
"""

import threading
import time
from typing import Protocol

# An outer run saves after a step in which an inner one took this long, so the next can stop at once.
LONG_SECS = 10.0


class Nestable(Protocol):
    @property
    def has_unsaved_steps(self) -> bool: ...

    @property
    def ctrl_c_count(self) -> int: ...

    def save_after_step(self) -> None: ...


_open: dict[Nestable, threading.Thread] = {}


class Nesting:
    """The place of one run among those that are open on its thread."""

    def __init__(self, run: Nestable) -> None:
        thread = threading.current_thread()
        self._outer = [each for each, owner in _open.copy().items() if owner is thread]
        self._began = time.monotonic()
        _open[run] = thread

    @property
    def is_nested(self) -> bool:
        return bool(self._outer)

    @property
    def must_run_on(self) -> bool:
        """Whether ending early would cost an outer run steps. Safe in a signal handler."""
        return any(each.has_unsaved_steps for each in self._outer)

    @property
    def outer_ctrl_c_count(self) -> int:
        return max((each.ctrl_c_count for each in self._outer), default=0)

    def close(self, run: Nestable) -> None:
        _open.pop(run, None)
        if time.monotonic() - self._began >= LONG_SECS:
            for each in self._outer:
                each.save_after_step()
