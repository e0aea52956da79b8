"""The random streams from before a fetch, in case the loader draws from them and then raises."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from time import monotonic_ns
from typing import Any

from stepkeeper._base import log
from stepkeeper._frameworks import stateful

from ._streams import States, same

# Every generator is watched for this many fetches. After them, only those that the loader drew from are,
# unless steps take this many times as long as noting them all.
_TRIAL_FETCHES = 4
AFFORDABLE = 200

_END = object()

_Getters = dict[str, Callable[[], Any]]


class FetchUndo:
    """Noting a generator's state takes microseconds, which a quick step cannot spare for all of them."""

    def __init__(self) -> None:
        self._before: States = {}  # empty unless a fetch is under way
        self._trials_left = _TRIAL_FETCHES
        self._drawn_from: set[str] = set()
        self._is_affordable = True
        self.in_doubt: list[str] = []  # on a resume, the generators that were not watched in a failed fetch

    def watching(self, batches: Iterator[Any], generators: Mapping[str, Any]) -> Iterator[Any]:
        self._before = {}
        rest = itertools.chain(batches)  # which, unlike some iterators, `iter` does not start over
        everything = {name: found.get for name, each in generators.items() if (found := stateful(each))}
        return itertools.chain(self._watch(rest, everything), rest)

    def undone(self, now: States) -> States:
        """The states `now`, as they were before the fetch that failed."""
        return {name: self._before.get(name, state) for name, state in now.items()}

    def unwatched(self, now: States) -> list[str]:
        return [name for name in now if name not in self._before]

    def _watch(self, batches: Iterator[Any], everything: _Getters) -> Iterator[Any]:
        # A sampler draws its seed at the first fetch, which therefore is always watched and proves nothing.
        watched, is_trial = everything, False
        while watched:
            start = monotonic_ns()
            self._before = before = {name: get() for name, get in watched.items()}
            noting_ns = monotonic_ns() - start
            batch = next(batches, _END)
            self._before = {}
            if self.in_doubt:
                self._settle_doubt(_changed(before, watched))
            if batch is _END:
                return
            if is_trial:
                self._drawn_from |= _changed(before, watched)
            yield batch
            if is_trial:
                self._trials_left -= 1
                self._is_affordable = monotonic_ns() - start >= AFFORDABLE * noting_ns
            is_trial = self._trials_left > 0
            if watched is everything and not (is_trial or self._is_affordable):
                watched = {name: get for name, get in everything.items() if name in self._drawn_from}

    def _settle_doubt(self, drawn_from: set[str]) -> None:
        """The fetch that failed has been made again. What it draws now, it may have drawn then too."""
        if twice := sorted(drawn_from.intersection(self.in_doubt)):
            why = f"the loader may have drawn from {twice} before it failed"
            advice = "For one that is, pass resume= with an earlier step"
            log.warning(f"{why}, so the resume may not be bit for bit. {advice}")
        self.in_doubt = []


def _changed(before: States, getters: _Getters) -> set[str]:
    return {name for name, get in getters.items() if not same(before[name], get())}
