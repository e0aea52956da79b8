"""The place in the data and in the random streams, and the way back to it after a restart.

The user's code above a loop runs again on a resume. So that it draws what it drew before, the streams
are noted at the start of each stretch that is repeated, set back for it, and then set forward.
"""

import copy
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from enum import StrEnum
from typing import Any, NotRequired, TypedDict

from stepkeeper._frameworks import adapters
from stepkeeper.checkpoint import AttributeChanges, Frozen, encode, encode_apart, freeze, thaw

from ._fetch_undo import FetchUndo
from ._loader import Loader, guard_loaders
from ._reading import Reading, ReadingState, Surroundings
from ._streams import States, rewound, same, set_states, states_of
from ._tape import Habits, new_habits

# Whether an object is older than the outermost loop, and so may be given to every pass.
_IsOld = Callable[[Any], bool]


class Phase(StrEnum):
    """Of an epoch: before, during and after its pass over the data."""

    FRESH = "fresh"
    OPEN = "open"
    DONE = "done"


class LoaderState(TypedDict, total=False):
    """What a checkpoint knows of the training loader."""

    passes: int
    reused: (
        bool | None
    )  # whether the same generators and state serve every pass; None until two have shown it
    is_lasting: bool  # whether the very same object does
    origin: States  # its generators when first seen,
    at_pass: States  # when this pass began,
    now: States  # and now
    memory_at_pass: Frozen | None  # the same for the attributes that have changed since it was first seen
    memory_now: Frozen | None
    state: Any  # its own `state_dict`
    state_at: int  # how many batches had been taken at that time
    habits: Habits
    reading: ReadingState
    opened_at: States | None  # for an iterator, the random streams when its first pass began
    first: str | None  # in format 1, a fingerprint of this pass's first batch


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


def _unused_loader() -> LoaderState:
    return {"passes": 0, "reused": None, "origin": {}, "habits": new_habits(may_fork=True)}


class DataPosition:
    def __init__(self, around: Surroundings) -> None:
        self.taken = 0  # the driver counts here itself, since a call per batch would cost too much
        self.has_looped = False
        self._around, self._streams = around, around.streams
        self._phase = Phase.FRESH
        self._at_entry: States | None = self._streams.capture()
        self._at_epoch: States | None = None
        self._at_pass: States | None = None
        self._has_skipped_loop = False
        self.loader: Loader | None = None
        self._of_loader = _unused_loader()
        self._memory = AttributeChanges({})
        self._reading: Reading | None = None  # while a pass is open
        self._unfinished: tuple[Reading, Iterator[Any]] | None = None  # of a loader that is an iterator
        self._resumed: PositionState | None = None  # until training is back where it was
        # What is needed to save a place from before a fetch that failed: see `undo_failed_fetch`.
        self._fetch = FetchUndo()
        self._loader_mark: tuple[Any, int] | None = None  # a state of the loader, and `taken` at that time
        self._before_pass: LoaderState | None = None  # `_loader_state()`, while a pass is being opened
        self._undone: PositionState | None = None
        guard_loaders()  # torchdata's loader, if it is in the state, starts workers as soon as that is read

    @property
    def taken_before_pass(self) -> int:
        """How many batches of this epoch are finished, when its pass has yet to begin."""
        return self._resumed["taken"] if self._resumed else 0

    @property
    def is_mid_epoch(self) -> bool:
        return self._resumed is not None and self._resumed["phase"] != Phase.FRESH

    def state(self) -> PositionState:
        if self._resumed is not None and self.is_mid_epoch:
            return self._resumed
        if self._undone is not None:
            return self._undone
        loader = self._loader_state()
        if self._phase == Phase.OPEN and self.loader and self.loader.stateful:
            self._loader_mark = copy.deepcopy(loader["state"]), self.taken
        return self._state_with(loader)

    def undoable(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The same batches, of a pass that has just begun, fetched so that `undo_failed_fetch` can work."""
        own = self.loader and self.loader.stateful
        is_open = self._phase == Phase.OPEN
        self._loader_mark = (copy.deepcopy(own.get()), self.taken) if own and is_open else None
        generators = self._streams.generators() | (self.loader.all_generators if self.loader else {})
        return self._fetch.watching(batches, generators)

    def undo_failed_fetch(self) -> bool:
        """The loader has raised. Make `state` give the place before that, and return whether it can."""
        if self._before_pass is not None and self._at_epoch is not None:
            self._undone = self._state_with(self._before_pass) | {"now": self._at_epoch}
        elif self._phase == Phase.OPEN and self.loader and self._resumed is None:
            # A loader's own state may have moved past the batch that failed, so use an earlier one.
            state, taken = self._loader_mark or (None, 0)
            streams, own = self._streams.capture(), states_of(self.loader.all_generators)
            loader = self._of_loader | {"now": self._fetch.undone(own), "state": state, "state_at": taken}
            loader |= self._reading_state()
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
        self._of_loader.setdefault("habits", new_habits(may_fork=False))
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
        self.loader = self._loader_mark = self._reading = self._unfinished = None
        self._memory = AttributeChanges({})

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
        self._end_reading()
        self._phase, self.taken, self._resumed = Phase.FRESH, 0, None
        self._before_pass = self._undone = None

    def warn_if_different(self) -> None:
        """Workers show only with their first batches whether they are as they were."""
        if self._reading:
            self._reading.warn_if_different()

    def end_pass(self) -> None:
        self._end_reading()
        self._phase = Phase.DONE

    def begin_pass(self, loader: Iterable[Any], epoch: int, is_old: _IsOld) -> Iterator[Any]:
        """The batches of this epoch that are still to come."""
        guard_loaders()
        opened = Loader(loader, self._streams.generators().values(), epoch)
        opened.set_epoch()
        resumed = self._resumed if self.is_mid_epoch else None
        if resumed is None:
            self._before_pass = self._loader_state().copy()
            batches = self._start(opened, is_old)
            self._before_pass = None
        elif resumed["phase"] == Phase.DONE:
            batches, self.taken = iter(()), resumed["taken"]
        elif (batches := self._resume(opened, resumed)) is None:  # type: ignore[assignment]
            self._streams.restore(resumed["now"])
            return iter(())
        self._phase, self._resumed = Phase.OPEN, None
        if resumed is not None:
            self._phase = Phase(resumed["phase"])
            self._streams.restore(resumed["now"])
        return batches

    def _loader_state(self) -> LoaderState:
        if self.loader is None:
            return self._of_loader
        own, now = self.loader.stateful, states_of(self.loader.all_generators)
        state: LoaderState = {"now": now, "state": own.get() if own else None, "state_at": self.taken}
        state["memory_now"] = None if self._reading else self._frozen_memory()
        return self._of_loader | state | self._reading_state()

    def _reading_state(self) -> LoaderState:
        state: LoaderState = {"habits": self._of_loader["habits"].copy()}
        if self._reading:
            state["reading"] = self._reading.state(self.taken)
        return state

    def _end_reading(self) -> None:
        if (reading := self._reading) is None:
            return
        self._reading = None
        reading.warn_if_different()
        if reading.indexed:
            reading.indexed.end()
        state = self._of_loader["reading"] = reading.state(self.taken)
        reading.earlier += self.taken
        if not self._unfinished:
            state.pop("tape", None)

    def _start(self, loader: Loader, is_old: _IsOld) -> Iterator[Any]:
        known, last = self._of_loader, self.loader
        is_same = last is not None and loader.loader is last.loader
        carried = None
        if last is None:
            carried = self._take_up(loader)
        else:
            known["reused"] = loader.is_same_as(last)
            self._memory = self._memory if is_same else loader.memory()
        earlier = known.get("reading", {}) if is_same or (last is None and known.get("is_lasting")) else {}
        known["is_lasting"] = is_same or (last is None and known.get("is_lasting", is_old(loader.loader)))
        known["passes"] += 1
        self.loader = loader
        if earlier and _is_iterator(loader):
            return self._go_on(loader, earlier)
        may_report_end = carried is not None and not self._finish_last_pass(loader, carried)
        self._at_pass, known["at_pass"] = self._streams.capture(), states_of(loader.all_generators)
        known["memory_at_pass"] = self._frozen_memory()
        known["opened_at"] = self._at_pass if _is_iterator(loader) else None
        reading = self._new_reading(loader, {})
        if reading.indexed and "indexed" in earlier:
            reading.indexed.follow(earlier["indexed"], is_same_process=is_same)
        batches = reading.open()
        if may_report_end:
            batches = _past_an_old_end(loader, batches)
        elif last is None and loader.stateful:
            encode({"the loader": loader.loader})  # refuse now what no checkpoint could hold
        return self._begin_reading(loader, reading, batches)

    def _take_up(self, loader: Loader) -> Any:
        """The first loader of this process, between passes. Returns any `state_dict` to go on from."""
        known, first_seen = self._of_loader, states_of(loader.generators)
        self._memory = loader.memory()
        if not known["passes"]:
            known["origin"] = first_seen
            return None
        loader.catch_up(known["passes"], known.get("is_lasting", False))
        if known.get("is_lasting"):
            self._set_memory(loader, known.get("memory_now"))
        # Until two passes have shown whether one loader serves them all, it is the same if it starts so.
        if known["reused"] or (known["reused"] is None and same(known["origin"], first_seen)):
            set_states(loader.generators, known["now"])
            return known["state"] if loader.stateful else None
        return None

    def _finish_last_pass(self, loader: Loader, state: Any) -> bool:
        """Give the loader the state of its last pass's end. Returns whether it is ready for the next."""
        assert loader.stateful
        loader.stateful.set(state)
        # A loader that loads lazily would draw for the finished pass as well as for the new one.
        with rewound(self._streams.generators() | loader.generators):
            return any(adapter.finish_lazy_load(loader.loader) for adapter in adapters())

    def _go_on(self, loader: Loader, earlier: ReadingState) -> Iterator[Any]:
        """With an iterator that the last pass has left unfinished."""
        if self._unfinished:
            self._reading, batches = self._unfinished
            return batches
        with rewound(self._streams.generators()):
            batches_or_none = self._reopen(loader, earlier, self._of_loader["opened_at"], 0)
        return iter(()) if batches_or_none is None else batches_or_none

    def _resume(self, loader: Loader, resumed: PositionState) -> Iterator[Any] | None:
        known = self._of_loader
        self._at_pass, self._memory = resumed["at_pass"], loader.memory()
        loader.catch_up(known["passes"] - 1, known.get("is_lasting", False))
        legacy = ReadingState(
            count=resumed["taken"], trail={"gaps": {}, "first": known.get("first"), "last": None}
        )
        saved = known.get("reading", legacy)
        return self._reopen(loader, saved, known.get("opened_at") or self._at_pass, resumed["taken"])

    def _reopen(
        self, loader: Loader, saved: ReadingState, at: States | None, taken: int
    ) -> Iterator[Any] | None:
        """Open the loader with the streams `at` their states of that time, and bring it to its place."""
        known, by_own_state = self._of_loader, 0
        self._streams.restore(at or {})
        set_states(loader.generators, known["at_pass"])
        self._set_memory(loader, known.get("memory_at_pass"))
        if loader.stateful and known["state"] is not None:
            loader.stateful.set(known["state"])
            by_own_state = known.get("state_at", taken)
        reading = self._new_reading(loader, saved)
        reading.earlier = saved["count"] - taken
        reopened = reading.reopen(saved["count"], by_own_state)
        set_states(loader.generators, known["now"])
        if reopened is None:
            return None
        self.loader, self.taken = loader, reopened[1] - reading.earlier
        return self._begin_reading(loader, reading, reopened[0])

    def _new_reading(self, loader: Loader, saved: ReadingState) -> Reading:
        position = weakref.proxy(self)
        return Reading(loader, self._around, self._of_loader["habits"], lambda: position.taken, saved)

    def _begin_reading(self, loader: Loader, reading: Reading, batches: Iterator[Any]) -> Iterator[Any]:
        self._reading = reading
        self._unfinished = (reading, batches) if _is_iterator(loader) else None
        return batches

    def _frozen_memory(self) -> Frozen | None:
        changed = self._memory.get() if self._around.is_saved else None
        return freeze(encode_apart("loader", changed, {})) if changed else None

    def _set_memory(self, loader: Loader, frozen: Frozen | None) -> None:
        if frozen:
            self._memory.set(thaw(frozen, "loader", self._memory.template(), {}, in_place=True))
            loader.set_epoch()


def _past_an_old_end(loader: Loader, batches: Iterator[Any]) -> Iterator[Any]:
    """Some loaders start over by themselves, and some first report the end that they stood at."""
    for first in batches:
        return itertools.chain([first], batches)
    return iter(loader.loader)


def _is_iterator(loader: Loader) -> bool:
    """One that `iter` does not start over. A class that is its own iterator usually does."""
    kind = type(loader.loader)
    return isinstance(loader.loader, Iterator) and not loader.stateful and not _resets(kind)


def _resets(kind: type) -> bool:
    code = getattr(getattr(kind, "__iter__", None), "__code__", None)
    return bool(code and code.co_names)
