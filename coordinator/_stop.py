"""The state of one stop, from a coordinator's start or `clear_stop` to the next."""

from collections.abc import Iterable

from stepkeeper.coordinator import _errors
from stepkeeper.coordinator._interrupts import Interrupts
from stepkeeper.coordinator._latch import Latch
from stepkeeper.coordinator._members import Member
from stepkeeper.coordinator._reasons import StopReason

# Later errors past this many are named in a note without their tracebacks.
MAX_TRACEBACK_NOTES = 20


class Stop:
    """Nothing here takes a lock or logs: a signal handler may call it while its own thread holds one."""

    def __init__(self) -> None:
        self.requested = Latch()
        self.joined = False
        self.next_join = Latch()  # ends the threads behind `stop_after` and `on_stop`
        self.callbacks: list[Member] = []
        self.interrupts = Interrupts()
        self._errors: dict[int, BaseException] = {}  # by id, so that each counts once
        self._reasons: dict[int, StopReason] = {}

    @property
    def errors(self) -> list[BaseException]:
        return list(self._errors.copy().values())

    @property
    def reason(self) -> StopReason | None:
        """The first of the gravest reasons: a signal or an error outranks a request before it."""
        if self._errors:
            return StopReason("error", _errors.describe(_first_of(self.errors)))
        reasons = self._reasons.copy()
        return reasons[max(reasons)] if reasons else None

    def interruption(self) -> BaseException | None:
        """What the first signal calls for, if there was one."""
        signalled = (reason for reason in self._reasons.copy().values() if reason.signum is not None)
        return next((reason.interruption() for reason in signalled), None)

    def request(self, reason: StopReason) -> None:
        self._reasons.setdefault(reason.severity, reason)
        self.requested.set()

    def fail(self, error: BaseException) -> None:
        if (key := id(error)) not in self._errors:
            # No call in between, so neither a signal nor another thread can come between these.
            self._errors[key] = _errors.unclaimed[key] = error
        self.requested.set()

    def end_join(self) -> None:
        self.joined = True
        self.next_join.set()
        self.next_join = Latch()
        self.callbacks = []

    def claim_error(self, notes: Iterable[str] = ()) -> BaseException | None:
        """The first error, with the later ones and `notes` attached."""
        errors = self.errors
        if not errors:
            return None
        first = _first_of(errors)
        later = [
            f"Later error {number}:\n{_errors.format_error(error)}"
            if number <= MAX_TRACEBACK_NOTES
            else f"Later error {number}: {_errors.describe(error)}"
            for number, error in enumerate((error for error in errors if error is not first), 1)
            if id(error) in _errors.unclaimed
        ]
        _errors.add_notes(first, [*later, *notes])
        claimed = (self.interruption() or first) if _errors.exits_well(first) else first
        _errors.claim(errors)
        return claimed


def _first_of(errors: list[BaseException]) -> BaseException:
    # Python prints nothing for a SystemExit, so an error that was only a note on one would be lost.
    return min(errors, key=lambda error: isinstance(error, SystemExit) + _errors.exits_well(error))
