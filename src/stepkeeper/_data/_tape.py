"""A loader that draws from the same random stream as the step does.

A replay runs the loader without the steps, so it would meet that stream at other places. The tape notes the
stream before each fetch that draws from it, and the replay sets it so again.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from time import monotonic_ns
from typing import Any, TypedDict

import xxhash

from stepkeeper._frameworks import LoadEvent, adapters, stateful
from stepkeeper.checkpoint import digest_of_all

from ._fetch_undo import AFFORDABLE
from ._streams import States, reseed, set_states, states_of

# Every stream is watched for this many fetches of a run, and at the first of each pass. At other fetches only
# those that the loader has drawn from are, unless steps are slow enough to pay for all.
_TRIAL_FETCHES = 64
# A state takes up to 5 kB. Beyond this many, the loader gets a stream of its own, or the oldest are dropped.
MOST_NOTES = 256

_END = object()


class Habits(TypedDict):
    """What the run has learnt of its loader. It depends on counts alone, so it is the same in every run."""

    trials_left: int
    draws_from: list[str]
    is_current: bool  # False in a run that was begun in format 1, whose bits must stay: it never forks


class TapeState(TypedDict):
    notes: dict[int, States]  # by the number of the fetch
    starts: list[int]  # the fetches at which a loader with an index began a pass, which decide its order
    noted: int  # how many fetches were, for a stream that the trial found
    may_fork: bool  # once something other than a loader with an index has drawn
    forked: list[str]  # the streams of which the loader has its own, since the last note
    has_gaps: bool


def new_habits(is_current: bool) -> Habits:
    return {"trials_left": _TRIAL_FETCHES, "draws_from": [], "is_current": is_current}


class Tape:
    def __init__(
        self, generators: Mapping[str, Any], habits: Habits, is_indexed: bool, saved: TapeState | None
    ) -> None:
        """A pass that `is_indexed` is resumed with no replay, so each of its draws is noted."""
        unique = {id(each): name for name, each in reversed(list(generators.items()))}
        self._generators = {name: generators[name] for name in unique.values()}
        self._habits, self._is_indexed = habits, is_indexed
        self._state = _copy(
            saved or TapeState(notes={}, starts=[], noted=0, may_fork=False, forked=[], has_gaps=False)
        )

    @property
    def has_gaps(self) -> bool:
        return self._state["has_gaps"]

    def state(self) -> TapeState:
        return _copy(self._state)

    def draws(self) -> dict[int, Callable[[], None]]:
        """By the number of a fetch, the function that sets the streams as they were before it."""
        notes = self._state["notes"].items()
        return {number: functools.partial(set_states, self._generators, states) for number, states in notes}

    def recording(self, batches: Iterator[Any], number: int) -> Iterator[Any]:
        """The same batches, from fetch `number` on. The streams must be as the last fetch has left them."""
        rest = itertools.chain(batches)  # which, unlike some iterators, `iter` does not start over
        if forked := self._state["forked"]:
            return self._forked(rest, states_of({name: self._generators[name] for name in forked}))
        marks = {name: found.mark for name, each in self._generators.items() if (found := stateful(each))}
        everything = {name: mark for name, mark in marks.items() if mark}
        left_at = {name: mark() for name, mark in everything.items()}
        return itertools.chain(self._record(rest, number, everything, left_at), rest)

    def _record(
        self, batches: Iterator[Any], first: int, everything: Mapping[str, Any], left_at: dict[str, Any]
    ) -> Iterator[Any]:
        habits, state, is_affordable = self._habits, self._state, True
        for number in itertools.count(first):
            if state["noted"] >= MOST_NOTES and state["may_fork"] and habits["is_current"]:
                yield from self._forked(batches, self._fork(number))
                return
            is_trial = habits["trials_left"] > 0 or number == 0
            watched = [
                name for name in everything if is_trial or is_affordable or name in habits["draws_from"]
            ]
            if not watched:
                return
            start = monotonic_ns()
            before = {name: everything[name]() for name in watched}
            moved = [name for name in watched if self._is_indexed or before[name] != left_at[name]]
            states = states_of({name: self._generators[name] for name in moved})
            noting_ns = monotonic_ns() - start
            spy = _Spy([everything[name] for name in moved], [before[name] for name in moved])
            with spy.watching() if moved else contextlib.nullcontext():
                batch = next(batches, _END)
            if batch is _END:
                return
            drawn = {name: mark for name in watched if (mark := everything[name]()) != before[name]}
            left_at |= drawn
            if is_trial:
                habits["trials_left"] = max(habits["trials_left"] - 1, 0)
                habits["draws_from"] = sorted({*habits["draws_from"], *drawn})
            if shared := {name: each for name, each in states.items() if name in drawn}:
                self._note(number, shared, spy)
            yield batch
            if is_trial or is_affordable:
                is_affordable = monotonic_ns() - start >= AFFORDABLE * noting_ns

    def _note(self, number: int, states: States, spy: _Spy) -> None:
        state = self._state
        notes, starts = state["notes"], state["starts"]
        notes[number] = states
        if spy.has_seen_a_start:
            starts.append(number)
        if states.keys() & self._habits["draws_from"]:
            state["noted"] += 1
            # What a dataset with an index draws changes only the batch at hand, and a fork would change it.
            if spy.has_seen_other_draws and not (spy.has_seen_a_start or self._is_indexed):
                state["may_fork"] = True
        if len(starts) > MOST_NOTES // 2:
            del starts[1]  # the first stays, for a wrapper that keeps the first pass
        if len(notes) > MOST_NOTES:
            del notes[next(each for each in notes if each not in starts)]
            state["has_gaps"] = True

    def _fork(self, number: int) -> States:
        """Seed a stream for the loader alone from each that it has shared. One note then serves for good."""
        shared = {
            name: self._generators[name] for name in self._habits["draws_from"] if name in self._generators
        }
        outer = states_of(shared)
        for generator in shared.values():
            reseed(generator, xxhash.xxh32_intdigest(digest_of_all(generator).encode()))
        own = states_of(shared)
        set_states(shared, outer)
        self._state["notes"][number], self._state["forked"] = dict(own), list(own)
        return own

    def _forked(self, batches: Iterator[Any], own: States) -> Iterator[Any]:
        streams = {name: found for name in own if (found := stateful(self._generators[name]))}

        def swap() -> None:
            for name, stream in streams.items():
                state, own[name] = own[name], stream.get()
                stream.set(state)

        while True:
            swap()
            try:
                batch = next(batches, _END)
            finally:
                swap()
            if batch is _END:
                return
            yield batch


class _Spy:
    """Tells what loaders with an index draw during one fetch from what the code around them does."""

    def __init__(self, marks: list[Callable[[], Any]], before: list[Any]) -> None:
        self._marks, self._last = marks, before
        self.has_seen_a_start = self.has_seen_other_draws = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        libraries = adapters()
        for adapter in libraries:
            adapter.spy_on_loads(self._note)
        try:
            yield
        finally:
            for adapter in libraries:
                adapter.spy_on_loads(None)
        self._note(LoadEvent.BEFORE)

    def _note(self, event: LoadEvent) -> None:
        last, self._last = self._last, [mark() for mark in self._marks]
        if event is LoadEvent.START:
            self.has_seen_a_start = True
        elif event is LoadEvent.BEFORE and last != self._last:
            self.has_seen_other_draws = True


def _copy(state: TapeState) -> TapeState:
    return {**state, "notes": dict(state["notes"]), "starts": list(state["starts"])}
