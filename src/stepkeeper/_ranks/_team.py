"""The processes of one run, as the step driver and the checkpoint writer see them."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from stepkeeper._base import Hook, Latch
from stepkeeper.coordinator import StopReason

Propose = Callable[[], Any]
Decide = Callable[[list[Any]], Any]

UNEVEN_ADVICE = (
    "Every rank must take the same number of steps, and reach the same break or finish(). "
    "For uneven numbers of batches, put the loop in `with ddp.join():`, or pass limit= to run.batches"
)


class Progress(NamedTuple):
    """How far a rank is."""

    steps: int  # that it has begun
    text: str


class TrainingThread(Protocol):
    """The training thread, as seen from the thread that agrees with the other ranks."""

    @property
    def boundaries(self) -> int:
        """How many steps and epochs have ended."""

    def alert(self) -> None:
        """Make the training thread look up at its next boundary."""


class Team:
    """A team of one, which agrees with itself at once. `Ranks` is the team of several."""

    rank = 0
    size = 1
    verdict = ""  # once the team has failed, which rank was first to fail, and why

    def __init__(self) -> None:
        self.alarm = Latch()
        self.on_alarm: Hook[[]] = Hook()
        # Told why, if a rank has failed and this one's training thread does not come back.
        self.on_abandon: Hook[[StopReason]] = Hook()
        self._progress: Callable[[], Callable[[], Progress] | None] = lambda: None

    def follow(self, progress: Callable[[], Progress]) -> None:
        """Ask this method, from any thread, how far this rank is. Its object is not kept alive."""
        self._progress = weakref.WeakMethod(progress)

    def progress(self) -> Progress:
        ask = self._progress()
        return ask() if ask else Progress(0, "no steps")

    @property
    def blames_another_rank(self) -> bool:
        """What ends this rank may be only the echo of another's failure, such as a broken connection."""
        return bool(self.verdict) and not self.verdict.startswith(f"rank {self.rank} failed")

    def decide(self, topic: str, decide: Callable[[], Any]) -> Any:
        """Return, on every rank, what `decide` returns on rank 0."""
        return self.agree(topic, lambda: None, lambda _: decide())

    def agree(
        self, topic: str, propose: Propose, decide: Decide, *, scatter: bool = False, prompt: bool = False
    ) -> Any:
        """Return, on every rank, what rank 0 decides from all ranks' proposals, which are JSON values.

        Every rank makes the same calls per topic, from one thread at a time. If either function raises,
        every rank raises. With `scatter` the decision is a list, of which each rank gets its own item.
        With `prompt`, a rank that does not come soon is an error.
        """
        decision = decide([propose()])
        return decision[0] if scatter else decision

    def meet(self, proposal: Any, merge: Decide, prompt: bool, checks_steps: bool) -> Any:
        """`agree`, between steps. With `checks_steps`, a rank that has begun a later step is an error."""
        return merge([proposal])

    def raise_alarm(self) -> None:
        """Tell every rank at once, not at a boundary, that the run is about to be ended."""
        self.hear_alarm()

    def hear_alarm(self) -> None:
        """Tell this rank alone."""
        self.alarm.set()
        self.on_alarm()

    def all_reach(self, point: str) -> bool:
        """Whether every rank says this within seconds. All get one answer, and it is no fault if it is no."""
        return True

    def call_meeting(self) -> bool:
        """Ask that all ranks meet at one boundary. Return whether that is the present one."""
        return True

    def meeting_due(self, boundary: int) -> bool:
        """Whether a meeting that some rank called falls on this boundary."""
        return False

    def meeting_ahead(self) -> bool:
        """Whether every boundary must ask `meeting_due`."""
        return False

    def leave(self, error: BaseException | None) -> None:
        """Part from the other ranks. An `error` that they did not agree on ends them too."""
