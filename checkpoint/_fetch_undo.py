"""The random streams from before a fetch, in case the loader draws from them and then raises."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from stepkeeper.checkpoint._streams import States, same

# A loader that has drawn nothing in this many fetches in a row is taken to draw only as a pass begins.
_QUIET_FETCHES = 4

_END = object()


class FetchUndo:
    """Noting the streams costs tens of microseconds, so only a loader that draws pays it at every step."""

    def __init__(self) -> None:
        self.before: tuple[States, States] | None = None  # None unless a fetch that may draw is under way
        self._quiet_fetches = 0
        self._draws = False

    def watching(self, batches: Iterator[Any], capture: Callable[[], tuple[States, States]]) -> Iterator[Any]:
        self.before = None
        rest = itertools.chain(batches)  # which, unlike some iterators, `iter` does not start over
        return itertools.chain(self._watch(rest, capture), rest)

    def _watch(self, batches: Iterator[Any], capture: Callable[[], tuple[States, States]]) -> Iterator[Any]:
        is_first = True  # a sampler draws its seed at the first fetch
        while is_first or self._draws or self._quiet_fetches < _QUIET_FETCHES:
            self.before = before = capture()
            batch = next(batches, _END)
            self.before = None
            if batch is _END:
                return
            if not (is_first or self._draws):
                self._draws = not same(before, capture())
                self._quiet_fetches += 1
            is_first = False
            yield batch
