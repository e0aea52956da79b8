"""The training loader from pass to pass: what it keeps between them, and opening it again after a restart."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypedDict

from stepkeeper._base import log
from stepkeeper._frameworks import SplitState, adapters
from stepkeeper.checkpoint import AttributeChanges, Frozen, encode, freeze

from ._loader import Loader
from ._reading import Reading, ReadingState, Surroundings
from ._streams import States, rewound, same, set_states, states_of
from ._tape import Habits, new_habits


class Program(NamedTuple):
    """What reading the user's loop has shown."""

    # Whether an object is older than the outermost loop, and so may be given to every pass.
    is_old: Callable[[Any], bool] = lambda loader: False
    calls_set_epoch: bool = False


class LoaderState(TypedDict, total=False):
    """What a checkpoint knows of the training loader."""

    passes: int
    reused: bool | None  # whether the same generators and state serve every pass; None until two show it
    is_lasting: bool  # whether the very same object does
    origin: States  # its generators when first seen,
    at_pass: States  # when this pass began,
    now: States  # and now
    memory: dict[str, Frozen]  # the attributes that its finished passes have changed
    state: Any  # its own `state_dict`
    state_at: int  # how many batches had been taken at that time
    habits: Habits
    reading: ReadingState
    opened_at: States | None  # for an iterator, the random streams when its first pass began
    split: SplitState | None  # if the ranks share out one order of the examples
    elsewhere: int  # how much of this epoch was finished under another split, in batches of this one
    first: str | None  # in format 1, a fingerprint of this pass's first batch


def unused_loader() -> LoaderState:
    return {"passes": 0, "reused": None, "origin": {}, "habits": new_habits(is_current=True)}


def loader_for_other_ranks(saved: LoaderState) -> LoaderState:
    """What still holds of it when the data is split another way."""
    return {**unused_loader(), "split": saved.get("split"), "elsewhere": saved.get("elsewhere", 0)}


class Passes:
    def __init__(self, around: Surroundings) -> None:
        self.taken = 0  # the driver counts here itself, since a call per batch would cost too much
        self.loader: Loader | None = None
        self.known = unused_loader()
        self._around, self._streams = around, around.streams
        self._memory = AttributeChanges({})
        self._reading: Reading | None = None  # while a pass is open
        self._unfinished: tuple[Reading, Iterator[Any]] | None = None  # of a loader that is an iterator

    @property
    def count(self) -> int:
        """How many batches of this epoch have been taken."""
        return self.known.get("elsewhere", 0) + self.taken

    def resume(self, known: LoaderState) -> None:
        self.known = known
        known.setdefault("habits", new_habits(is_current=False))

    def state(self) -> LoaderState:
        if self.loader is None:
            return self.known
        own, now = self.loader.stateful, states_of(self.loader.all_generators)
        return self.state_with({"now": now, "state": own.get() if own else None, "state_at": self.taken})

    def state_with(self, current: LoaderState) -> LoaderState:
        state = self.known | current | {"habits": self.known["habits"].copy()}
        if self._reading:
            state["reading"] = self._reading.state(self.taken)
        return state

    def flaws(self) -> list[str]:
        """What a resume would get wrong about the open loader. Also warns if this one has."""
        if not (self._reading and self.loader):
            return []
        self._reading.warn_if_different()
        flaws = self.loader.flaws()
        return flaws + self._reading.flaws() if self.known.get("is_lasting") else flaws

    def counters(self) -> list[tuple[str, str]]:
        """The numbers that the open loader counts in, each as the path of a part and an attribute."""
        return self._reading.counters.changed() if self._reading else []

    def is_split_anew(self, loader: Loader) -> bool:
        """Whether the pass that a checkpoint was saved in was shared out among other ranks."""
        if (saved := self.known.get("split")) is None:
            return False
        replicas = loader.split.state()["replicas"] if loader.split else saved["replicas"]
        return not self.known["passes"] or replicas != saved["replicas"]

    def rest(self, loader: Loader, taken: int) -> tuple[SplitState | None, int]:
        """What other ranks have left after `taken` batches each, and how many batches precede it now."""
        saved = self.known["split"]
        if not (saved and loader.split) or (live := loader.split.state())["size"] != saved["size"]:
            return None, 0
        start = min(saved["start"] + _examples_in(taken, saved) * saved["replicas"], saved["size"])
        return live | {"order": saved["order"], "start": start}, loader.split.batches_before(start)

    def start_rest(self, loader: Loader, program: Program, taken: int) -> Iterator[Any]:
        """A new pass over the `rest`."""
        rest, before = self.rest(loader, taken)
        self.known = {**unused_loader(), "elsewhere": before}
        if rest and loader.split:
            loader.split.go_on_from(rest)
        else:
            why = "its loader no longer has a DistributedSampler over as many examples"
            log.warning(f"the epoch starts again from its first batch, since {why}")
        loader.drop_own_state()
        return self.start(loader, program, rest)

    def start(self, loader: Loader, program: Program, rest: SplitState | None = None) -> Iterator[Any]:
        known, last = self.known, self.loader
        own_state = None
        if last is None:
            known.setdefault("is_lasting", program.is_old(loader.loader))
            own_state = self._take_up(loader)
        else:
            known["reused"], known["is_lasting"] = (
                loader.has_generators_of(last),
                loader.loader is last.loader,
            )
            if not known["is_lasting"]:
                self._memory, known["memory"] = loader.memory(), {}
        self._memory.begin()  # what the program changes between passes, it will change again
        earlier = known.get("reading", {}) if known["is_lasting"] else {}
        known["passes"] += 1
        self.loader = loader
        known["split"] = rest or (loader.split.state() if loader.split else None)
        if earlier and loader.is_iterator:
            return self._go_on(loader, earlier)
        may_report_end = own_state is not None and not self._finish_last_pass(loader, own_state)
        known["at_pass"] = states_of(loader.all_generators)
        known["opened_at"] = self._streams.capture() if loader.is_iterator else None
        reading = self._new_reading(loader, {})
        if reading.indexed and "indexed" in earlier:
            reading.indexed.follow(earlier["indexed"], is_same_process=last is not None)
        batches = reading.open()
        if may_report_end:
            batches = _past_an_old_end(loader, batches)
        elif last is None and loader.stateful:
            encode({"the loader": loader.loader})  # refuse now what no checkpoint could hold
        return self._begin_reading(loader, reading, batches)

    def reopen(self, loader: Loader, taken: int, at_pass: States | None) -> Iterator[Any] | None:
        """The rest of the pass that a checkpoint was saved in, or None if a stop comes first."""
        known = self.known
        self._remember(loader)
        loader.catch_up(known["passes"] - 1, known.get("is_lasting", False))
        if (split := known.get("split")) and split["start"] and loader.split:
            loader.split.go_on_from(split)
        of_format_1 = ReadingState(count=taken, trail={"gaps": {}, "first": known.get("first"), "last": None})
        saved = known.get("reading", of_format_1)
        batches = self._reopen(loader, saved, known.get("opened_at") or at_pass, taken)
        if batches is not None and split and loader.split:
            size = loader.split.state()["batch_size"]
            known["split"] = split | {
                "batch_size": size,
                "short": self.taken * size - _examples_in(taken, split),
            }
        return batches

    def end(self) -> None:
        if (reading := self._reading) is None:
            return
        self._reading = None
        self._end_split()
        state = self.known["reading"] = reading.end(self.taken)
        if not self._unfinished:
            state.pop("tape", None)
        if self._around.is_saved:
            self.known["memory"] = {kind: freeze(each) for kind, each in self._memory.keep().items()}

    def close(self) -> None:
        """Let go of the loader, which may have workers."""
        self._end_split()
        self.loader = self._reading = self._unfinished = None
        self._memory = AttributeChanges({})

    def _end_split(self) -> None:
        if self.loader and self.loader.split:
            self.loader.split.end()

    def _take_up(self, loader: Loader) -> Any:
        """The first loader of this process, between passes. Returns any `state_dict` to go on from."""
        known, first_seen = self.known, states_of(loader.generators)
        self._remember(loader)
        if not known["passes"]:
            known["origin"] = first_seen
            return None
        loader.catch_up(known["passes"], known["is_lasting"])
        # Until two passes have shown whether one loader serves them all, it is the same if it starts so.
        if not (known["reused"] or (known["reused"] is None and same(known["origin"], first_seen))):
            return None
        set_states(loader.generators, known["now"])
        loader.set_epoch()  # which may seed them
        return known["state"] if loader.stateful else None

    def _remember(self, loader: Loader) -> None:
        self._memory = loader.memory()
        if self.known.get("is_lasting") and (memory := self.known.get("memory")):
            self._memory.restore(memory)
            loader.set_epoch()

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
            reopened = self._reopen(loader, earlier, self.known["opened_at"], 0)
        return iter(()) if reopened is None else reopened

    def _reopen(
        self, loader: Loader, saved: ReadingState, at: States | None, taken: int
    ) -> Iterator[Any] | None:
        """Open the loader with the streams `at` their states of that time, and bring it to its place."""
        known, by_own_state = self.known, 0
        self._streams.restore(at or {})
        set_states(loader.generators, known["at_pass"])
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
        passes = weakref.proxy(self)
        return Reading(loader, self._around, self.known["habits"], lambda: passes.taken, saved)

    def _begin_reading(self, loader: Loader, reading: Reading, batches: Iterator[Any]) -> Iterator[Any]:
        self._reading = reading
        self._unfinished = (reading, batches) if loader.is_iterator else None
        return batches


def _examples_in(batches: int, split: SplitState) -> int:
    return batches * split["batch_size"] - split["short"]


def _past_an_old_end(loader: Loader, batches: Iterator[Any]) -> Iterator[Any]:
    """Some loaders start over by themselves, and some first report the end that they stood at."""
    for first in batches:
        return itertools.chain([first], batches)
    return iter(loader.loader)
