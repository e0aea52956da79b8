"""The state of one stop, from a coordinator's start or `clear_stop` to the next."""

from stepkeeper.coordinator import _errors
from stepkeeper.coordinator._latch import Latch
from stepkeeper.coordinator._members import Member
from stepkeeper.coordinator._reasons import StopReason

# Later errors past this many are named in a note without their tracebacks.
MAX_TRACEBACK_NOTES = 20


class Stop:
    """Nothing here takes a lock or logs: a signal handler may call it while its own thread holds one."""

    def __init__(self) -> None:
        self.requested = Latch()
        self.joined = Latch()
        self.errors: list[BaseException] = []
        self.callbacks: list[Member] = []
        self.interrupted = False  # a KeyboardInterrupt has been seen, so the next one must not wait
        self._reasons: dict[int, StopReason] = {}

    @property
    def reason(self) -> StopReason | None:
        """The first of the gravest reasons: a signal or an error outranks a request before it."""
        if self.errors:
            return StopReason("error", _errors.describe(self.errors[0]))
        reasons = self._reasons.copy()
        return reasons[max(reasons)] if reasons else None

    def request(self, reason: StopReason) -> None:
        self._reasons.setdefault(reason.severity, reason)
        self.requested.set()

    def fail(self, error: BaseException) -> None:
        if not any(error is known for known in self.errors):
            _errors.unclaimed[id(error)] = error
            self.errors.append(error)
        self.requested.set()

    def claim_error(self, live: list[Member]) -> BaseException | None:
        """The first error, with the later ones and the `live` members attached as notes."""
        errors = self.errors.copy()
        if not errors:
            return None
        notes = [
            f"Later error {number}:\n{_errors.format_error(error)}"
            if number <= MAX_TRACEBACK_NOTES
            else f"Later error {number}: {_errors.describe(error)}"
            for number, error in enumerate(errors[1:], 1)
            if _errors.unclaimed.pop(id(error), None) is not None
        ]
        _errors.add_notes(errors[0], [*notes, *(member.whereabouts() for member in live)])
        _errors.unclaimed.pop(id(errors[0]), None)
        return errors[0]
