"""Errors that have passed through a run's loops, and that the program may have caught inside the block."""

from stepkeeper._base import describe
from stepkeeper._loop._context import RunContext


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
        if self._stopper is not None:
            raise RuntimeError(
                f"this run cannot go on after {self._stopper}: leave the block, and start again"
            )


def _caught_in(where: str, error: BaseException | None) -> str:
    return f"{'an error' if error is None else describe(error)} in {where}, which the program caught"
