"""The random streams from before a fetch, in case the loader draws from them and then raises."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from stepkeeper.checkpoint._adapter import stateful
from stepkeeper.checkpoint._streams import States, same

# Every generator is watched for this many fetches, and from then on only those that the loader drew from.
_TRIAL_FETCHES = 4

_END = object()


class FetchUndo:
    """Noting a generator's state takes microseconds, so a loader that draws nothing is soon left alone."""

    def __init__(self) -> None:
        self._before: States = {}  # empty unless a fetch is under way
        self._trials_left = _TRIAL_FETCHES
        self._drawn_from: set[str] = set()

    def watching(self, batches: Iterator[Any], generators: Mapping[str, Any]) -> Iterator[Any]:
        self._before = {}
        rest = itertools.chain(batches)  # which, unlike some iterators, `iter` does not start over
        return itertools.chain(self._watch(rest, generators), rest)

    def undone(self, now: States) -> States:
        """The states `now`, as they were before the fetch that failed."""
        return {name: self._before.get(name, state) for name, state in now.items()}

    def _watch(self, batches: Iterator[Any], generators: Mapping[str, Any]) -> Iterator[Any]:
        everything = {name: found.get for name, each in generators.items() if (found := stateful(each))}
        # A sampler draws its seed at the first fetch, which therefore is always watched and proves nothing.
        watched, is_trial = everything, False
        while watched:
            self._before = before = {name: get() for name, get in watched.items()}
            batch = next(batches, _END)
            self._before = {}
            if batch is _END:
                return
            if is_trial:
                self._trials_left -= 1
                self._drawn_from |= {name for name, get in watched.items() if not same(before[name], get())}
            is_trial = self._trials_left > 0
            if not is_trial and watched is everything:
                watched = {name: get for name, get in everything.items() if name in self._drawn_from}
            yield batch
