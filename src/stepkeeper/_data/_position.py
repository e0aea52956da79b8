"""The place in the data and in the random streams, and the way back to it after a restart.

The user's code above a loop runs again on a resume. So that it draws what it drew before, the streams
are noted at the start of each stretch that is repeated, set back for it, and then set forward.
"""

import copy
from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import Any, NotRequired, TypedDict

from ._fetch_undo import FetchUndo
from ._loader import Loader, guard_loaders
from ._passes import LoaderState, Passes, Program, loader_for_other_ranks, unused_loader
from ._reading import Surroundings
from ._streams import States, same, states_of


class Phase(StrEnum):
    """Of an epoch: before, during and after its pass over the data."""

    FRESH = "fresh"
    OPEN = "open"
    DONE = "done"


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
    is_ahead: NotRequired[bool]  # its pass is done, and another rank's is not


class DataPosition:
    def __init__(self, around: Surroundings) -> None:
        self.passes = Passes(around)
        self.has_looped = False
        self._streams = around.streams
        self._phase = Phase.FRESH
        self._at_entry: States | None = self._streams.capture()
        self._at_epoch: States | None = None
        self._at_pass: States | None = None
        self._has_skipped_loop = self._is_ahead = False
        self._expected: int | None = None  # the count at which the pass will begin, if it is split anew
        self._resumed: PositionState | None = None  # until training is back where it was
        # What is needed to save a place from before a fetch that failed: see `undo_failed_fetch`.
        self._fetch = FetchUndo()
        self._loader_mark: tuple[Any, int] | None = None  # a state of the loader, and `taken` at that time
        self._before_pass: LoaderState | None = None  # while a pass is being opened
        self._undone: PositionState | None = None
        guard_loaders()  # torchdata's loader, if it is in the state, starts workers as soon as that is read

    @property
    def taken_before_pass(self) -> int:
        """How many batches of this epoch are finished, when its pass has yet to begin."""
        if self._resumed is None:
            return 0
        saved = self._resumed["taken"] + self._resumed["loader"].get("elsewhere", 0)
        return saved if self._expected is None else self._expected

    @property
    def is_mid_epoch(self) -> bool:
        return self._resumed is not None and self._resumed["phase"] != Phase.FRESH

    def state(self) -> PositionState:
        if self._resumed is not None and self.is_mid_epoch:
            return self._resumed
        if self._undone is not None:
            return self._undone
        loader, state = self.passes.loader, self.passes.state()
        if self._phase == Phase.OPEN and loader and loader.stateful:
            self._loader_mark = copy.deepcopy(state["state"]), self.passes.taken
        return self._state_with(state)

    def undoable(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The same batches, of a pass that has just begun, fetched so that `undo_failed_fetch` can work."""
        loader = self.passes.loader
        own = loader.stateful if loader and self._phase == Phase.OPEN else None
        self._loader_mark = (copy.deepcopy(own.get()), self.passes.taken) if own else None
        generators = self._streams.generators() | (loader.all_generators if loader else {})
        return self._fetch.watching(batches, generators)

    def undo_failed_fetch(self) -> bool:
        """The loader has raised. Make `state` give the place before that, and return whether it can."""
        if self._before_pass is not None and self._at_epoch is not None:
            self._undone = self._state_with(self._before_pass) | {"now": self._at_epoch}
        elif self._phase == Phase.OPEN and self.passes.loader and self._resumed is None:
            # A loader's own state may have moved past the batch that failed, so use an earlier one.
            state, taken = self._loader_mark or (None, 0)
            streams, own = self._streams.capture(), states_of(self.passes.loader.all_generators)
            loader = self.passes.state_with(
                {"now": self._fetch.undone(own), "state": state, "state_at": taken}
            )
            self._undone = self._state_with(loader)
            self._undone["now"] = self._fetch.undone(streams)
            self._undone["in_doubt"] = self._fetch.unwatched(streams | own)
        return self._undone is not None

    def _state_with(self, loader: LoaderState) -> PositionState:
        mid_epoch = self._phase != Phase.FRESH
        return {
            "looped": self.has_looped,
            "phase": self._phase.value,
            "taken": self.passes.taken,
            "now": self._streams.capture(),
            "at_entry": self._at_entry if self.has_looped else None,
            "at_epoch": self._at_epoch if mid_epoch else None,
            "at_pass": self._at_pass if self._phase == Phase.OPEN else None,
            "loader": loader,
            "is_ahead": self._phase == Phase.DONE and self._is_ahead,
        }

    def resume(self, state: PositionState) -> None:
        self._resumed = state
        self.passes.resume(state["loader"])
        self._at_entry, self._fetch.in_doubt = state["at_entry"], state.get("in_doubt", [])
        self._streams.restore(self._at_entry or state["now"])
        if not state["looped"]:
            self._resumed = None  # a trainer that owns the loop goes on from here

    @staticmethod
    def is_lost_elsewhere(state: PositionState) -> bool:
        """Whether it is in a pass whose rest cannot be found on another number of ranks."""
        if state["phase"] == Phase.OPEN:
            return state["taken"] > 0 and not state["loader"].get("split")
        return state.get("is_ahead", False)

    def resume_elsewhere(self, state: PositionState, own_streams: bool, starts_again: bool) -> None:
        """Resume on another number of ranks."""
        state = state | {"loader": loader_for_other_ranks(state["loader"])}
        if not own_streams:
            state |= {"now": {}, "at_entry": self._at_entry, "at_epoch": {}, "at_pass": {}}
        if starts_again or (state["phase"] == Phase.OPEN and not state["loader"]["split"]):
            state |= {"phase": Phase.FRESH.value, "taken": 0, "loader": unused_loader()}
        self.resume(state)

    def expect(self, loader: Iterable[Any]) -> None:
        """The pass over `loader` has yet to begin, and the program may ask for its count first."""
        resumed = self._resumed
        if resumed and resumed["phase"] == Phase.OPEN and self.passes.known.get("split"):
            opened = Loader(loader, ())
            if self.passes.is_split_anew(opened):
                self._expected = self.passes.rest(opened, resumed["taken"])[1]

    def close(self) -> None:
        self._loader_mark = None
        self.passes.close()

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
        self.passes.end()
        self._phase, self.passes.taken, self._resumed = Phase.FRESH, 0, None
        self.passes.known["elsewhere"] = 0
        self._before_pass = self._undone = None

    def end_pass(self, is_ahead: bool = False) -> None:
        self.passes.end()
        self._phase, self._is_ahead = Phase.DONE, is_ahead

    def begin_pass(self, loader: Iterable[Any], epoch: int, program: Program) -> Iterator[Any]:
        """The batches of this epoch that are still to come."""
        guard_loaders()
        # The version that wrote format 1 overrode the program's own call.
        is_left_to_program = program.calls_set_epoch and self.passes.known["habits"]["is_current"]
        opened = Loader(loader, self._streams.generators().values(), epoch, is_left_to_program)
        opened.set_epoch()
        if self._resumed is not None and self.is_mid_epoch:
            return self._resume_pass(opened, program, self._resumed)
        self._before_pass, self._at_pass = self.passes.state().copy(), self._streams.capture()
        batches = self.passes.start(opened, program)
        self._phase, self._before_pass, self._resumed = Phase.OPEN, None, None
        return batches

    def _resume_pass(self, loader: Loader, program: Program, resumed: PositionState) -> Iterator[Any]:
        if resumed["phase"] == Phase.OPEN and self.passes.is_split_anew(loader):
            self._streams.restore(resumed["now"])
            self._at_pass = self._streams.capture()
            rest = self.passes.start_rest(loader, program, resumed["taken"])
            self._phase, self._resumed = Phase.OPEN, None
            return rest
        batches: Iterator[Any] | None = iter(())
        self._at_pass = resumed["at_pass"]
        if resumed["phase"] == Phase.DONE:
            self.passes.taken = resumed["taken"]
        else:
            batches = self.passes.reopen(loader, resumed["taken"], self._at_pass)
        self._streams.restore(resumed["now"])
        if batches is None:
            return iter(())
        self._phase, self._resumed = Phase(resumed["phase"]), None
        self._is_ahead = resumed.get("is_ahead", False)
        return batches
