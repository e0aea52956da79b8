"""A running hash of a pass's batches, by which a replay knows that it has given the same ones."""

import collections
import itertools
import math
from collections.abc import Iterator
from time import monotonic_ns
from typing import Any, TypedDict

import xxhash

from ._fetch_undo import AFFORDABLE
from ._loader import fingerprint

# This many batches of an attempt are hashed whatever it costs. Later, quick steps have only some hashed.
_FREE_BATCHES = 256
_END = object()


class TrailState(TypedDict):
    gaps: dict[int, int]  # from each of these batches on, how far apart the hashed ones are
    first: str | None  # the fingerprint of the first batch
    last: tuple[int, str, str | None] | None  # the last that was hashed, the hash up to it, its fingerprint


class Budget:
    """Keeps hashing under a small share of the time."""

    def __init__(self) -> None:
        self.gap = 1
        self._free = _FREE_BATCHES
        self._cost_ns = math.inf  # the least so far, so that one hiccup does not count

    def note(self, cost_ns: int, since_last_ns: int) -> None:
        self._free -= 1
        self._cost_ns = min(self._cost_ns, cost_ns)
        if self._free < 0 and since_last_ns < AFFORDABLE * self._cost_ns:
            self.gap *= 2


class Trail:
    def __init__(self, budget: Budget, saved: TrailState | None) -> None:
        self._budget, self._saved = budget, saved
        self._gaps = dict(saved["gaps"]) if saved else {}
        self._first: str | None = None
        self._recent: collections.deque[tuple[int, str, str | None]] = collections.deque(maxlen=64)
        self._differs_at_ends = self._differs = False

    def differs(self, only_at_ends: bool) -> bool:
        """Whether a replay has given other batches: any, or the first or the last."""
        return self._differs_at_ends or (self._differs and not only_at_ends)

    def state(self, taken: int) -> TrailState:
        """A fetch that failed may have left some batches hashed that are not trained on."""
        last = max((each for each in self._recent if each[0] < taken), default=None)
        gaps = {number: gap for number, gap in self._gaps.items() if last and number < last[0]}
        return {"gaps": gaps, "first": self._first, "last": last}

    def following(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The same batches. Those between two that are hashed pass through no Python code."""
        return itertools.chain.from_iterable(self._stretches(itertools.chain(batches)))

    def _stretches(self, batches: Iterator[Any]) -> Iterator[Any]:
        number, gap, running, noted_at = 0, 0, "", 0
        last = self._saved and self._saved["last"]
        while (batch := next(batches, _END)) is not _END:
            start = monotonic_ns()
            mark = fingerprint(batch)
            running = xxhash.xxh3_64_hexdigest(f"{running}{mark}".encode())
            self._note(number, mark, running)
            is_replay = last is not None and number < last[0]
            if not is_replay:
                self._budget.note(monotonic_ns() - start, start - noted_at)
                if self._budget.gap != gap:
                    self._gaps[number] = self._budget.gap
            gap, noted_at = self._gaps.get(number, gap), start
            yield (batch,)
            yield itertools.islice(batches, gap - 1)
            number += gap

    def _note(self, number: int, mark: str | None, running: str) -> None:
        self._recent.append((number, running, mark))
        if number == 0:
            self._first = mark
            self._differs_at_ends = self._saved is not None and self._saved["first"] not in (None, mark)
        if self._saved and (last := self._saved["last"]) and last[0] == number:
            self._differs = last[1] != running
            self._differs_at_ends = self._differs_at_ends or last[2] != mark
