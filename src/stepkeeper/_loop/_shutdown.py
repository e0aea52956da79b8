"""How far a run has got in stopping, and what it raises at the end. All ranks go through it together."""

from enum import Enum, auto

from stepkeeper._base import describe
from stepkeeper.coordinator import EARLY_ENDS, EXIT_STATUS, Preempted, RankError, StopReason

from ._context import RunContext
from ._proposal import RankProposal, Request


class CaughtErrors:
    """The run never sees the `except` clause. It learns of it when the program goes on."""

    def __init__(self, context: RunContext) -> None:
        self._counters, self._context = context.counters, context
        self._whole_from = 0  # the step count from which the state is whole again
        self._last: tuple[int, str] | None = None  # the count that puts the last error behind, and its text
        self._reported: list[BaseException] = []  # the coordinator's errors, when a boundary last raised
        self._stopper: str | None = None  # the text of a caught error that has stopped the coordinator

    @property
    def is_torn(self) -> bool:
        """Whether the state may hold half a step. It is the program's own again after one more whole step."""
        # A second Ctrl-C can land anywhere, also in a step that catches it, or in a loop that is not ours.
        return self._counters.step < self._whole_from or self._context.stop.interrupts.twice

    @property
    def has_stopped_the_run(self) -> bool:
        return self._stopper is not None

    def description(self) -> str | None:
        """The last error, unless the program has trained on since."""
        if self._stopper is None and self._last and self._counters.step < self._last[0]:
            return self._last[1]
        return self._stopper

    def note_failure(self, where: str, error: BaseException | None = None, is_step: bool = False) -> None:
        """Work on the state was cut short. A step that was counts as done if the program trains on."""
        # Within a torn step, an error that is not a step's own is the same one on its way further out.
        if self._counters.step >= self._whole_from or is_step:
            self._whole_from = self._counters.step + (2 if is_step else 1)
            if is_step or self._last is None or self._last[0] != self._whole_from:
                self._last = self._whole_from, _caught_in(where, error)

    def note_harmless(self, where: str, error: BaseException | None) -> None:
        """An error between steps, which leaves the state whole."""
        self._last = self._counters.step + 1, _caught_in(where, error)

    def note_raising(self) -> None:
        self._reported = self._context.stop.errors

    def note_caught(self, raised: BaseException) -> bool:
        """The program has caught what a boundary raised. Return whether that was an error, now dealt with."""
        reported, self._reported = self._reported, []
        if not isinstance(raised, Exception):
            return False
        text = f"{describe(raised)}, which the program caught"
        self._last = self._counters.step + 1, text
        if reported:
            self._context.stop.forget(reported)
            self._stopper = text
        return True

    def refuse_if_stopped(self) -> None:
        """A write can be tried again, but the loopers that an error has ended do not come back."""
        if (error := self._stopper) is not None:
            raise RuntimeError(f"this run cannot go on after {error}: leave the block, and start again")


def _caught_in(where: str, error: BaseException | None) -> str:
    return f"{'an error' if error is None else describe(error)} in {where}, which the program caught"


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
        """The answer to `run.should_stop()`. Among several ranks it is no until they have agreed."""
        is_stopping_alone = self._context.is_alone and self._context.coord.should_stop()
        if is_ending := self.ends_loops or self._context.must_finish or is_stopping_alone:
            self.has_told_program = True
        return is_ending

    def adopt(self, agreed: RankProposal) -> None:
        self._write_has_failed = agreed.failed
        if Request.FINISH in agreed.requests:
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
    """Whether a run whose training has ended still fails for it. A time limit or a request is no cause."""
    return reason is not None and reason.kind in ("signal", "error")
