"""The inside of a coordinator, which loopers and `Run` may use and programs may not."""

import signal
from collections.abc import Callable
from enum import Enum, auto

from stepkeeper.coordinator._members import Members
from stepkeeper.coordinator._reasons import StopReason
from stepkeeper.coordinator._signals import DeferredSignals, Listener
from stepkeeper.coordinator._stop import Stop


class Block(Enum):
    """Where the program stands with regard to `with coord:`."""

    OUTSIDE = auto()  # `join` raises what a signal calls for
    INSIDE = auto()  # that is left to the end of the block
    LEAVING = auto()  # the block's own `join` is under way


class Control:
    """The present stop, the members and the signals of one coordinator."""

    def __init__(self, clean_types: tuple[type[BaseException], ...] | None) -> None:
        self._clean_types = clean_types
        self.stop = Stop(clean_types)
        self.members = Members()
        self.block = Block.OUTSIDE
        self._listener: Listener | None = None

    def renew_stop(self) -> None:
        self.stop = Stop(self._clean_types)

    def enter_block(self) -> None:
        self.block = Block.INSIDE

    def leave_block(self) -> None:
        self.block = Block.LEAVING

    def end_block(self) -> None:
        self.block, self.stop.signal_is_unraised = Block.OUTSIDE, False
        self.release_signals()

    def signal_listener(self, on_signal: Callable[[int], bool] | None = None) -> Listener:
        """If this call is the first, signals go to `on_signal`, which may pass them to `note_signal`."""
        self._listener = self._listener or Listener(on_signal or self.note_signal)
        return self._listener

    def note_signal(self, signum: int) -> bool:
        """Stop for a signal that our handler took, and return whether it is a second Ctrl-C."""
        self.stop.signal_is_unraised = True
        if signum == signal.SIGINT:
            return self.stop.interrupts.note_handled()
        self.stop.request(StopReason.for_signal(signum))
        return False

    def defer_signals(self) -> DeferredSignals:
        """Keep our signals from ending the process after they are released, until the result is closed."""
        return DeferredSignals(self._listener)

    def release_signals(self) -> None:
        if listener := self._listener:
            listener.close()
            self._listener = None
