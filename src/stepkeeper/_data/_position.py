"""The place in the data and in the random streams, and the way back to it after a restart.

The user's code above a loop runs again on a resume. So that it draws what it drew before, the streams
are noted at the start of each stretch that is repeated, set back for it, and then set forward.
"""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from enum import StrEnum
from typing import Any, NotRequired, TypedDict

from stepkeeper._base import log
from stepkeeper._frameworks import adapters
from stepkeeper.checkpoint import encode
from stepkeeper.stats import StepStatsCollector

from ._fetch_undo import FetchUndo
from ._loader import Loader, fingerprint, guard_loaders
from ._streams import States, Streams, rewound, same, set_states, states_of

_Ask = Callable[[], bool]


class Phase(StrEnum):
    """Of an epoch: before, during and after its pass over the data."""

    FRESH = "fresh"
    OPEN = "open"
    DONE = "done"


class LoaderState(TypedDict, total=False):
    """What a checkpoint knows of the training loader."""

    passes: int
    reused: bool | None  # whether one loader serves every pass; None until two have shown it
    origin: States  # its generators when first seen,
    at_pass: States  # when this pass began,
    now: States  # and now
    first: str | None  # a fingerprint of this pass's first batch
    state: Any  # its own `state_dict`
    state_at: int  # how many batches had been taken at that time


class PositionState(TypedDict):
    looped: bool  # in a loop of ours, as opposed to calling `end_step`
    phase: str
    taken: int  # batches, in this epoch
    now: States  # the random streams now,
    at_entry: States | None  # when the run was entered,
    at_epoch: States | None  # when this epoch began,
    at_pass: States | None  # and when its pass began
    loader: LoaderState
    in_doubt: NotRequired[list[str]]  # the generators that a failed fetch may have drawn from


_OTHER_BATCHES = (
    "this epoch's first batch is not what it was before the restart, so the resume is not bit for bit. "
    "Keep the data and the batch size as they were, shuffle a copy of the data and not the data itself, "
    "and put any generator of your own in the state"
)


def _unused_loader() -> LoaderState:
    return {"passes": 0, "reused": None, "origin": {}}


class DataPosition:
    def __init__(self, streams: Streams, stats: StepStatsCollector) -> None:
        self.taken = 0  # the driver counts here itself, since a call per batch would cost too much
        self.has_looped = False
        self._streams, self._stats = streams, stats
        self._phase = Phase.FRESH
        self._at_entry: States | None = streams.capture()
        self._at_epoch: States | None = None
        self._at_pass: States | None = None
        self._has_skipped_loop = False
        self._loader: Loader | None = None
        self._of_loader = _unused_loader()
        self._resumed: PositionState | None = None  # until training is back where it was
        # What is needed to save a place from before a fetch that failed: see `undo_failed_fetch`.
        self._fetch = FetchUndo()
        self._loader_mark: tuple[Any, int] | None = None  # a state of the loader, and `taken` at that time
        self._before_pass: LoaderState | None = None  # `_loader_state()`, while a pass is being opened
        self._undone: PositionState | None = None
        guard_loaders()  # torchdata's loader, if it is in the state, starts workers as soon as that is read

    @property
    def is_mid_epoch(self) -> bool:
        return self._resumed is not None and self._resumed["phase"] != Phase.FRESH

    def state(self) -> PositionState:
        if self._resumed is not None and self.is_mid_epoch:
            return self._resumed
        if self._undone is not None:
            return self._undone
        loader = self._loader_state()
        if self._phase == Phase.OPEN and self._loader and self._loader.stateful:
            self._loader_mark = copy.deepcopy(loader["state"]), self.taken
        return self._state_with(loader)

    def undoable(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The same batches, of a pass that has just begun, fetched so that `undo_failed_fetch` can work."""
        own = self._loader and self._loader.stateful
        is_open = self._phase == Phase.OPEN
        self._loader_mark = (copy.deepcopy(own.get()), self.taken) if own and is_open else None
        generators = self._streams.generators() | (self._loader.all_generators if self._loader else {})
        return self._fetch.watching(batches, generators)

    def undo_failed_fetch(self) -> bool:
        """The loader has raised. Make `state` give the place before that, and return whether it can."""
        if self._before_pass is not None and self._at_epoch is not None:
            self._undone = self._state_with(self._before_pass) | {"now": self._at_epoch}
        elif self._phase == Phase.OPEN and self._loader and self._resumed is None:
            # A loader's own state may have moved past the batch that failed, so use an earlier one.
            state, taken = self._loader_mark or (None, 0)
            streams, own = self._streams.capture(), states_of(self._loader.all_generators)
            loader = self._of_loader | {"now": self._fetch.undone(own), "state": state, "state_at": taken}
            self._undone = self._state_with(loader)
            self._undone["now"] = self._fetch.undone(streams)
            self._undone["in_doubt"] = self._fetch.unwatched(streams | own)
        return self._undone is not None

    def _state_with(self, loader: LoaderState) -> PositionState:
        mid_epoch = self._phase != Phase.FRESH
        return {
            "looped": self.has_looped,
            "phase": self._phase.value,
            "taken": self.taken,
            "now": self._streams.capture(),
            "at_entry": self._at_entry if self.has_looped else None,
            "at_epoch": self._at_epoch if mid_epoch else None,
            "at_pass": self._at_pass if self._phase == Phase.OPEN else None,
            "loader": loader,
        }

    def resume(self, state: PositionState) -> None:
        self._resumed, self._of_loader = state, state["loader"]
        self._at_entry, self._fetch.in_doubt = state["at_entry"], state.get("in_doubt", [])
        self._streams.restore(self._at_entry or state["now"])
        if not state["looped"]:
            self._resumed = None  # a trainer that owns the loop goes on from here

    def resume_elsewhere(self, state: PositionState, own_streams: bool) -> None:
        """Resume with the data split another way: only the random streams can go on, if they were ours."""
        if own_streams:
            self.resume(state | {"phase": Phase.FRESH.value, "taken": 0, "loader": _unused_loader()})

    def close(self) -> None:
        """Let go of the loader, which may have workers."""
        self._loader = self._loader_mark = None

    def begin_loop(self, again: bool) -> None:
        """An outermost loop starts. With `again`, it ended before the checkpoint, and a later one resumes."""
        if self._has_skipped_loop:
            self._resumed = None  # the place inside that loop is of no use to this one
        elif self._resumed is not None:
            self._streams.restore(self._resumed["now"])
            if not again and not self.is_mid_epoch:
                self._resumed = None
        elif not self.has_looped and self._at_entry and same(self._at_entry, self._streams.capture()):
            self._at_entry = None  # nothing above the loop draws, so a resume need not go back for it
        self.has_looped = True

    def skip_loop(self) -> None:
        """The loop that has just begun ends at once. Saves keep the place in it until another begins."""
        self._has_skipped_loop = True

    def begin_epoch(self) -> None:
        if self._resumed is not None and self.is_mid_epoch:
            self._streams.restore(self._resumed["at_epoch"] or {})
        else:
            self.end_epoch()  # a program that has caught an error may start the same epoch over
        self._at_epoch = self._streams.capture()

    def end_epoch(self) -> None:
        self._phase, self.taken, self._resumed = Phase.FRESH, 0, None
        self._before_pass = self._undone = None

    def end_pass(self) -> None:
        self._phase = Phase.DONE

    def begin_pass(self, loader: Iterable[Any], epoch: int, interrupted: _Ask) -> Iterator[Any]:
        """The batches of this epoch that are still to come."""
        guard_loaders()
        opened = Loader(loader, self._streams.generators().values())
        opened.set_epoch(epoch)
        resumed = self._resumed if self.is_mid_epoch else None
        if resumed is None:
            self._before_pass = self._loader_state().copy()
            batches = self._start(opened)
            self._before_pass = None
        elif resumed["phase"] == Phase.DONE:
            batches, self.taken = iter(()), resumed["taken"]
        elif (batches := self._replay(opened, resumed, interrupted)) is None:  # type: ignore[assignment]
            self._streams.restore(resumed["now"])
            return iter(())
        self._phase, self._resumed = Phase.OPEN, None
        if resumed is not None:
            self._phase = Phase(resumed["phase"])
            self._streams.restore(resumed["now"])
        return batches

    def _loader_state(self) -> LoaderState:
        if self._loader is None:
            return self._of_loader
        own, now = self._loader.stateful, states_of(self._loader.all_generators)
        return {**self._of_loader, "now": now, "state": own.get() if own else None, "state_at": self.taken}

    def _start(self, loader: Loader) -> Iterator[Any]:
        known = self._of_loader
        first_seen = states_of(loader.generators)
        carried = None
        if self._loader is not None:
            known["reused"] = loader.is_same_as(self._loader)
        elif not known["passes"]:
            known["origin"] = first_seen
        # Resumed between passes. Until two passes have shown whether one loader serves them all, take it
        # for the same if it starts out the same.
        elif known["reused"] or (known["reused"] is None and same(known["origin"], first_seen)):
            set_states(loader.generators, known["now"])
            carried = known["state"]
        known["passes"] += 1
        self._at_pass, known["at_pass"] = self._streams.capture(), states_of(loader.all_generators)
        is_first, self._loader = self._loader is None, loader
        if loader.stateful and carried is not None:
            return self._after_finished_pass(loader, carried)
        batches = iter(loader.loader)
        if is_first and loader.stateful:
            encode({"the loader": loader.loader})  # refuse now what no checkpoint could hold
        return batches if loader.stateful else self._noting_first(batches)

    def _after_finished_pass(self, loader: Loader, state: Any) -> Iterator[Any]:
        """Bring the loader to the end of its last pass, drawing nothing, and start the next."""
        assert loader.stateful
        loader.stateful.set(state)
        # A loader that loads lazily would draw for the finished pass as well as for the new one.
        with rewound(self._streams.generators()):
            if is_lazy := any(adapter.finish_lazy_load(loader.loader) for adapter in adapters()):
                set_states(loader.generators, self._of_loader["at_pass"])
        if is_lazy:
            return iter(loader.loader)
        # Some loaders start over by themselves, and some first report the end that they stood at.
        batches = iter(loader.loader)
        for first in batches:
            return itertools.chain([first], batches)
        return iter(loader.loader)

    def _noting_first(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Note the first batch of a pass. On a replay, say so if it is not the one that was noted."""

        def first() -> Iterator[Any]:
            for batch in itertools.islice(batches, 1):
                before, self._of_loader["first"] = self._of_loader.get("first"), fingerprint(batch)
                if self.is_mid_epoch and before != self._of_loader["first"]:
                    log.warning(_OTHER_BATCHES)
                yield batch

        return itertools.chain(first(), batches)

    def _replay(self, loader: Loader, resumed: PositionState, interrupted: _Ask) -> Iterator[Any] | None:
        known = self._of_loader
        self._at_pass = resumed["at_pass"]
        self._streams.restore(self._at_pass or {})
        set_states(loader.generators, known["at_pass"])
        skip = resumed["taken"]
        has_state = loader.stateful is not None and known["state"] is not None
        if loader.stateful and has_state:
            loader.stateful.set(known["state"])
            skip -= known.get("state_at", skip)
        batches = iter(loader.loader)
        if skip and not has_state:
            batches = self._noting_first(batches)
        for count in range(skip):
            if interrupted():
                return None
            with self._stats.span("data/replay"):
                if next(batches, self) is self:
                    ended = f"the loader ended after {count}: resume with the same data and batch size"
                    raise RuntimeError(f"the checkpoint is {skip} batches into this epoch, but {ended}")
        set_states(loader.generators, known["now"])
        self._loader, self.taken = loader, resumed["taken"]
        return batches
