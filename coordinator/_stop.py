"""The inside of a coordinator, which loopers and `Run` may use and programs may not."""

import signal
import sys
from collections.abc import Callable, Iterable
from enum import Enum, auto

from stepkeeper._base import Latch, add_notes, describe, format_error, log, warn_of_missing_apis

from . import _errors
from ._ctrl_c import Interrupts, interrupt_in
from ._members import Member, Members
from ._reasons import REQUESTED, StopReason, StopRequest
from ._signals import DeferredSignals, Listener

# Later errors past this many are named in a note without their tracebacks.
MAX_TRACEBACK_NOTES = 20


class Stop:
    """Requesting it takes no lock and logs nothing: a signal handler may, while its thread holds a lock."""

    def __init__(self, clean_types: tuple[type[BaseException], ...] | None) -> None:
        self.requested = StopRequest()
        self.joined = False
        self.next_join = Latch()  # ends the threads behind `stop_after` and `on_stop`
        self.callbacks: list[Member] = []
        self.interrupts = Interrupts(self.requested)
        self.last_raised: BaseException | None = None
        self.signal_is_unraised = False  # our handler has taken one, and nothing has been raised for it
        self._clean_types = clean_types
        self._noted = 0  # how many later errors are notes on the first already
        self._errors: dict[int, BaseException] = {}  # by id, so that each counts once

    @property
    def errors(self) -> list[BaseException]:
        return list(self._errors.copy().values())

    @property
    def reason(self) -> StopReason | None:
        """The first of the gravest reasons: a signal or an error outranks a request before it."""
        if self._errors:
            return StopReason("error", describe(_first_of(self.errors)))
        reasons = self.requested.reasons.copy()
        return reasons[max(reasons)] if reasons else None

    def is_clean(self, error: BaseException) -> bool:
        return _errors.is_clean(error, self._clean_types)

    def interruption(self) -> BaseException | None:
        """What the first signal calls for, if there was one."""
        for reason in self.requested.reasons.copy().values():
            if reason.signum == signal.SIGINT and self.interrupts.first_raised:
                return self.interrupts.first_raised  # a new one would be counted as a second
            if reason.signum is not None:
                return reason.interruption()
        return None

    def request(self, reason: StopReason) -> None:
        self.requested.add(reason)

    def fail(self, error: BaseException) -> None:
        if (key := id(error)) not in self._errors:
            # No call in between, so neither a signal nor another thread can come between these.
            self._errors[key] = _errors.unclaimed[key] = error
        self.requested.set()

    def forget(self, errors: list[BaseException]) -> None:
        """The program has handled `errors`, so nothing raises them again. The stop stands."""
        self.request(REQUESTED)
        for error in errors:
            self._errors.pop(id(error), None)
        self._noted = 0

    def end_join(self) -> None:
        self.joined = True
        self.next_join.set()
        self.next_join = Latch()
        self.callbacks = []

    def raise_error(self, notes: Iterable[str] = ()) -> None:
        """Raise the first error, if there is one. It keeps its context, so the caller's becomes a note."""
        if not (errors := self.errors):
            return
        first, failure = _first_of(errors), self._callers_failure()
        if failure is not None and _errors.exits_well(first):  # status 0 would hide the failure
            _errors.claim_errors(errors)
            return
        if failure is not None and _has_something_to_say(failure):
            notes = [*notes, f"Raised while this error was being handled:\n{format_error(failure)}"]
            if isinstance(first, SystemExit):  # Python prints none of its notes
                log.error("a thread exited while this error was being handled", exc_info=failure)
        if (error := self.claim_error(notes)) is not None:
            self.last_raised, context = error, error.__context__
            try:
                raise error
            finally:
                # A frozen dataclass refuses plain assignment.
                BaseException.__setattr__(error, "__context__", context)

    def raise_for_handled_signal(self) -> None:
        """Raise what the signal calls for, once, unless the caller is failing already."""
        is_unraised, self.signal_is_unraised = self.signal_is_unraised, False
        if not is_unraised or self.interrupts.twice or self._callers_failure() is not None:
            return
        if interruption := self.interruption():
            raise interruption

    def claim_error(self, notes: Iterable[str] = ()) -> BaseException | None:
        """The first error, with the later ones and `notes` attached."""
        errors = self.errors
        if not errors:
            return None
        first = _first_of(errors)
        others, later = [error for error in errors if error is not first], []
        for number, error in enumerate(others[self._noted :], self._noted + 1):
            text = f"\n{format_error(error)}" if number <= MAX_TRACEBACK_NOTES else f" {describe(error)}"
            later.append(f"Later error {number}:{text}")
        add_notes(first, [*later, *notes])
        self._noted = len(errors) - 1
        if _errors.exits_well(first):
            first = self.interruption() or first
        _errors.claim_errors(errors)
        return first

    def _callers_failure(self) -> BaseException | None:
        """The exception being handled, unless it is no failure, or has been reported."""
        error = sys.exception()
        if error is None or id(error) in self._errors or _errors.only_wraps(error, self.errors):
            return None
        if _errors.exits_well(error) or _errors.is_cancellation(error):
            return None
        cause = _errors.unwrapped(error, self.last_raised)
        if cause is not error and isinstance(cause, SystemExit):  # it is raised again, out of its group
            return None
        return None if self.is_clean(error) else error


def _has_something_to_say(error: BaseException) -> bool:
    return isinstance(error.code, str) if isinstance(error, SystemExit) else not interrupt_in(error)


def _first_of(errors: list[BaseException]) -> BaseException:
    # Python prints nothing for a SystemExit, so an error that was only a note on one would be lost.
    return min(errors, key=lambda error: isinstance(error, SystemExit) + _errors.exits_well(error))


class Block(Enum):
    """Where the program stands with regard to `with coord:`."""

    OUTSIDE = auto()  # `join` raises what a signal calls for
    INSIDE = auto()  # that is left to the end of the block
    LEAVING = auto()  # the block's own `join` is under way


class Control:
    """The present stop, the members and the signals of one coordinator."""

    def __init__(self, clean_types: tuple[type[BaseException], ...] | None) -> None:
        warn_of_missing_apis()
        self._clean_types = clean_types
        self.stop = Stop(clean_types)
        self.members = Members()
        self.block = Block.OUTSIDE
        self._listener: Listener | None = None

    def renew_stop(self) -> None:
        self.stop = Stop(self._clean_types)

    def enter_block(self) -> None:
        self.block = Block.INSIDE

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
