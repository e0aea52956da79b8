"""What an adapter offers for its library's loaders: skipping by index, and dealing an epoch out anew."""

from collections.abc import Callable, Iterator, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol, TypedDict


class DataTools(NamedTuple):
    """What an adapter borrows to follow the random streams in a loader's workers."""

    generators_in: Callable[[Any], dict[str, Any]]  # those that a value leads to, and the global ones
    fingerprint: Callable[[Any], str | None]


class LoadEvent(Enum):
    START = auto()  # of a pass
    BEFORE = auto()  # a batch is asked for,
    AFTER = auto()  # and has come


class IndexedPass(Protocol):
    """One pass over a loader whose dataset has an index. It is made just before the loader is opened."""

    skipped: int  # how many batches were passed over without being loaded
    may_draw_lazily: bool  # whether its sampler may draw from a shared stream after the first batch

    @property
    def doubt(self) -> str | None:
        """Why its batches are not those of the unbroken run, if that has shown."""

    @property
    def must_reload(self) -> bool:
        """Whether its workers come to their place only by loading the finished batches again."""

    @property
    def flaws(self) -> list[str]:
        """What a resume would get wrong."""

    def follow(self, earlier: Any, is_same_process: bool) -> None:
        """Go on from the `state` that the pass before has ended in."""

    def resume(
        self, state: Any, taken: int, reloaded: int | None, draws: Mapping[int, Callable[[], None]]
    ) -> int:
        """Have the loader open `reloaded` batches before `taken`, or with None at its start.

        Returns `taken` at today's batch size. `draws` has, by the number of a fetch, the function that
        sets the streams as they were before it.
        """

    def note_opened(self, batches: Iterator[Any]) -> None: ...

    def state(self, taken: int) -> Any: ...

    def end(self) -> None: ...


class SplitState(TypedDict):
    """How a pass deals one order of the examples out to the ranks."""

    size: int
    order: dict[str, Any]  # what else decides it
    replicas: int
    batch_size: int
    short: int  # how many examples the finished batches lack, if they were of another size
    start: int  # the place in the order at which this pass begins


class Split(Protocol):
    """The sampler of a loader that does so."""

    def state(self) -> SplitState:
        """Of a pass that begins now, at the start of the order."""

    def batches_before(self, start: int) -> int:
        """By how many a pass that begins at `start` is shorter than a whole one."""

    def go_on_from(self, state: SplitState) -> None:
        """Until `end`, deal out only the rest of that order."""

    def end(self) -> None: ...
