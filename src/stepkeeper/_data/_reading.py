"""One reading of a loader from its start, and the way back into it: by index if it can be, or by a replay."""

from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any, NamedTuple, TypedDict

from stepkeeper._base import format_secs, log
from stepkeeper.stats import StepStatsCollector

from ._counters import Counters
from ._loader import Loader
from ._streams import Streams
from ._tape import Habits, Tape, TapeState
from ._trail import Budget, Trail, TrailState

REPORT_EVERY_SECS = 10.0

_NOT_THE_SAME = "so the resume is not bit for bit"
_ADVICE = "Keep the data as it was, and put any generator of your own in the state"


class ReadingState(TypedDict, total=False):
    count: int  # of the batches that are trained on, in earlier passes too
    tape: TapeState
    trail: TrailState
    indexed: Any
    must_reload: bool  # the dataset has made a generator that only loading brings to its place


class Surroundings(NamedTuple):
    streams: Streams
    stats: StepStatsCollector
    budget: Budget
    is_saved: bool  # in a run with no checkpoints nothing need be noted
    must_stop: Callable[[], bool]
    is_out_of_time: Callable[[], bool]


class Reading:
    """It lasts for one pass, unless the loader is an iterator that the next pass goes on with."""

    def __init__(
        self,
        loader: Loader,
        around: Surroundings,
        habits: Habits,
        taken: Callable[[], int],
        saved: ReadingState,
    ) -> None:
        self._loader, self._around, self._saved = loader, around, saved
        self.earlier = 0  # batches that earlier passes have taken from it
        self.indexed = indexed = loader.indexed_pass(taken) if around.is_saved else None
        self._tape = self._trail = None
        if around.is_saved and not loader.stateful:
            if loader.may_draw and (indexed is None or indexed.may_draw_lazily or loader.look_ahead):
                generators = around.streams.generators() | loader.all_generators
                self._tape = Tape(generators, habits, indexed is not None, saved.get("tape"))
            # A checkpoint of format 1 has no place in the index, and is replayed.
            if indexed is None or (saved and "indexed" not in saved):
                self._trail = Trail(around.budget, saved.get("trail"))
        self._taken, self._has_warned = taken, False
        self._late: list[str] | None = None
        self.counters = Counters(loader.parts if indexed else {})

    def open(self) -> Iterator[Any]:
        return self._recording(self._begin(), 0)

    def reopen(self, count: int, by_own_state: int) -> tuple[Iterator[Any], int] | None:
        """The batches after the first `count`, and that count at today's batch size. None if stopped.

        The loader's own state has taken it past the first `by_own_state`.
        """
        draws, skipped = self._tape.draws() if self._tape else {}, by_own_state
        if self.indexed and "indexed" in self._saved:
            reloaded = None if self._saved["must_reload"] else int(self._loader.is_wrapped)
            resized = self.indexed.resume(self._saved["indexed"], count, reloaded, draws)
            count = count if self._loader.stateful else resized
        batches, progress = self._begin(), _Progress(count)
        loaded = 0
        while (done := skipped + loaded + (self.indexed.skipped if self.indexed else 0)) < count:
            if self._must_give_up(done, count):
                return None
            if done in draws:
                draws[done]()
            with self._around.stats.span("data/replay"):
                if next(batches, self) is self:
                    ended = f"the loader ended after {done}: resume with the same data and batch size"
                    raise RuntimeError(f"the checkpoint is {count} batches into this epoch, but {ended}")
            loaded += 1
            progress.note(done + 1)
        if self._tape and self._tape.state()["forked"] and count in draws:
            draws[count]()
        self.warn_if_different()
        return self._recording(batches, count), count

    def end(self, taken: int) -> ReadingState:
        self.warn_if_different()
        if self.indexed:
            self.indexed.end()
        state = self.state(taken)
        self.earlier += taken
        return state

    def flaws(self) -> list[str]:
        """What a resume in a later pass would get wrong, if the same loader serves that too."""
        flaws = [
            f"it keeps the iterator {path} from pass to pass. Give that to run.batches itself, with limit="
            for path in self._loader.kept_iterators()
        ]
        if self.indexed:
            flaws += [
                f"it makes the generator {path} late. Make it in __init__" for path in self._late_generators()
            ]
            flaws += self.indexed.flaws
        return flaws

    def warn_if_different(self) -> None:
        why = self.indexed.doubt if self.indexed else None
        # Where the tape has gaps, batches that are thrown away anyway were augmented differently.
        if self._trail and self._trail.differs(only_at_ends=bool(self._tape and self._tape.has_gaps)):
            why = "it gives other batches than before the restart"
        if why and not self._has_warned:
            self._has_warned = True
            log.warning(f"the loader is not as it was: {why}, {_NOT_THE_SAME}. {_ADVICE}")

    def state(self, taken: int) -> ReadingState:
        state = ReadingState(count=self.earlier + taken)
        if self._tape:
            state["tape"] = self._tape.state()
        if self._trail:
            state["trail"] = self._trail.state(state["count"])
        if self.indexed:
            state["indexed"] = self.indexed.state(taken)
            state["must_reload"] = bool(self._late_generators()) or self.indexed.must_reload
        return state

    def _late_generators(self) -> list[str]:
        """Looked for once in a pass, when loading has begun."""
        if self._late is None and self._taken():
            self._late = self._loader.late_generators()
        return self._late or []

    def _begin(self) -> Iterator[Any]:
        batches = iter(self._loader.loader)
        if self.indexed:
            self.indexed.note_opened(batches)
        return self._trail.following(batches) if self._trail else batches

    def _recording(self, batches: Iterator[Any], number: int) -> Iterator[Any]:
        return self._tape.recording(batches, number) if self._tape else batches

    def _must_give_up(self, done: int, count: int) -> bool:
        if self._around.is_out_of_time():
            raise RuntimeError(
                "the time limit came while the loader was read again up to the checkpoint, after "
                f"{done:,} of {count:,} batches, and would on every restart. Allow more time, or use a "
                "loader that can skip: a DataLoader over a dataset with an index, or one with a state_dict"
            )
        return self._around.must_stop()


class _Progress:
    def __init__(self, total: int) -> None:
        self._total = total
        self._start = self._said_at = monotonic()

    def note(self, done: int) -> None:
        now = monotonic()
        if now - self._said_at >= max(REPORT_EVERY_SECS, min((now - self._start) / 4, 60)):
            self._said_at, left = now, format_secs((now - self._start) * (self._total - done) / done)
            log.warning(
                f"reading the loader up to the checkpoint: batch {done:,}/{self._total:,}, {left} left"
            )
