"""What a run remembers of a `break`, for the snapshot that it holds after one and for a resume from that."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from time import monotonic_ns

from stepkeeper._base import log

# A snapshot names the loop that was left: this one, or an outermost one.
OUT_OF_PASS = "the pass"

# Ranks stop waiting for one another at a `break` once this many in a row were not seen by all.
_MOST_UNSEEN = 3


class Breaks:
    def __init__(self, left_loop: str | None, speaks: bool) -> None:
        self._speaks = speaks  # of several ranks, only one does
        self.left_loop = left_loop  # for the snapshot being taken, or from a checkpoint until obeyed
        self.after_loop_ns: int | None = None  # how long the code after the outermost loop took last time
        self._left_at: int | None = None
        self._unseen = 0

    @property
    def is_after_last_loop(self) -> bool:
        """Whether a `break` has left the outermost loop, and none has begun since."""
        return self._left_at is not None

    def is_seen_by_all(self, ask_ranks: Callable[[], bool]) -> bool:
        """A rank that keeps its loop in a variable, for a progress bar say, never sees a `break`."""
        is_seen = self._unseen < _MOST_UNSEEN and ask_ranks()
        self._unseen = 0 if is_seen else self._unseen + 1
        return is_seen

    @contextlib.contextmanager
    def having_left(self, loop: str | None) -> Iterator[None]:
        """A snapshot that is taken in this block says that a `break` has left `loop`."""
        self.left_loop = loop
        try:
            yield
        finally:
            self.left_loop = None

    def note_last_loop_left(self) -> None:
        self._left_at = monotonic_ns()

    def note_loop_running(self) -> None:
        if self._left_at is not None:
            self.after_loop_ns, self._left_at = monotonic_ns() - self._left_at, None

    def take(self, loop: str) -> bool:
        """Whether the checkpoint is of a `break` out of `loop`. Another outermost loop makes that void."""
        if self.left_loop is None or (self.left_loop == OUT_OF_PASS and loop != OUT_OF_PASS):
            return False
        left, self.left_loop = self.left_loop, None
        if loop != OUT_OF_PASS and self._speaks:
            goes_on = "with the code after it" if left == loop else "in another loop, which trains on"
            log(logging.WARNING, f"the checkpoint was saved just after a `break`; the run goes on {goes_on}")
        return left == loop
