"""How far a run has got in stopping, and what it raises at the end. All ranks go through it together."""

from enum import Enum, auto

from stepkeeper._loop._caught import CaughtErrors
from stepkeeper._loop._context import RunContext
from stepkeeper._loop._proposal import RankProposal
from stepkeeper.coordinator import EARLY_ENDS, EXIT_STATUS, Preempted, RankError, StopReason


class Phase(Enum):
    TRAINING = auto()
    STOPPING = auto()  # the ranks have agreed on a reason, and the last save is yet to be taken
    STOPPED = auto()  # that save was taken at this very boundary, so nothing more is run or saved here
    OVERRUN = auto()  # the program has ended more steps since, in a loop of its own


class Shutdown:
    def __init__(self, context: RunContext, finished: bool) -> None:
        self._context = context
        self.errors = CaughtErrors(context)
        self.reason: StopReason | None = None  # the agreed one
        self.finished = finished  # for good, by `run.finish()`
        self.raised: BaseException | None = None  # by the last boundary, until the program comes back
        self.has_told_program = False  # `run.should_stop()` has said yes
        self._stopped_at: int | None = None
        self._write_has_failed = False

    @property
    def phase(self) -> Phase:
        if self._stopped_at is None:
            return Phase.TRAINING if self.reason is None else Phase.STOPPING
        return Phase.STOPPED if self._stopped_at == self._context.counters.boundaries else Phase.OVERRUN

    @property
    def has_stopped(self) -> bool:
        """Whether it is STOPPED or OVERRUN."""
        return self._stopped_at is not None

    @property
    def ends_loops(self) -> bool:
        return self.finished or self.reason is not None

    @property
    def is_hurried(self) -> bool:
        """Whether the run is being ended, so that slow work is left for the resume. A request is no hurry."""
        if self._write_has_failed or self.errors.has_stopped_the_run:
            return True
        return self.reason is not None and self.reason.kind != "requested"

    @property
    def has_graver_reason(self) -> bool:
        """Whether this rank has a reason to stop that outranks the agreed one."""
        own = self._context.stop.reason
        return own is not None and (self.reason is None or own.severity > self.reason.severity)

    def tell_program(self) -> bool:
        """The answer to `run.should_stop()`. Among several ranks it waits for their agreement."""
        context = self._context
        if (
            self.ends_loops
            or context.requests.must_finish
            or (context.is_alone and context.coord.should_stop())
        ):
            self.has_told_program = True
            return True
        return False

    def adopt(self, agreed: RankProposal) -> None:
        self._write_has_failed = agreed.failed
        if agreed.finish:
            self.finished = True
        if agreed.reason:
            self.reason, stop = StopReason(*agreed.reason), self._context.stop
            if self.reason.kind != "error":
                stop.request(self.reason)
            elif not stop.errors:
                stop.fail(RankError(self.reason.detail))

    def stop_here(self) -> None:
        self._stopped_at = self._context.counters.boundaries

    def raise_outcome(self, write_failure: BaseException | None) -> None:
        """Raise `write_failure`, or else what the reason calls for, if anything."""
        if write_failure is not None and self.reason is not None and self.reason.kind == "error":
            self._context.stop.fail(write_failure)  # it becomes a note on the error that came first
            write_failure = None
        self.raised = self._exception() if write_failure is None else write_failure
        if self.raised is not None:
            self.errors.note_raising()
            raise self.raised

    def note_caught(self) -> None:
        """The program is back. An error that it has caught is dealt with; a signal will be raised again."""
        raised, self.raised = self.raised, None
        if raised is not None and self.errors.note_caught(raised):
            self.reason = self._stopped_at = None

    def close(self) -> None:
        self.raised = None  # its traceback refers to the user's frames, and to ours

    def _exception(self) -> BaseException | None:
        if self.reason is None:
            return None
        if self.reason.kind == "error":
            return self._context.stop.claim_error()
        if self.reason.kind in EARLY_ENDS.values():
            return Preempted(EXIT_STATUS[self.reason.kind], self.reason.detail)
        return self.reason.interruption()


def ends_in_failure(reason: StopReason | None) -> bool:
    """A time limit or a request that comes when training has ended does not."""
    return reason is not None and reason.kind in ("signal", "error")
