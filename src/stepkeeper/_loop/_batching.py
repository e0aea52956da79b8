"""The arguments of `run.batches`, and how they turn a loader's batches into steps."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import chain, islice
from typing import Any, NamedTuple

from stepkeeper._data import Loader
from stepkeeper._ranks import Progress


class Batching(NamedTuple):
    loader: Iterable[Any]
    group: int | None = None
    limit: int | None = None
    # Given the batches to come and the count of those that are finished, it returns the ones to train on.
    filter: Callable[[Iterator[Any], int], Iterator[Any]] | None = None

    def steps(self) -> int | None:
        """How many the whole pass has, as far as that can be known."""
        lengths = [] if self.limit is None else [self.limit]
        if isinstance(self.loader, Sized):
            with contextlib.suppress(TypeError):  # a DataLoader over a dataset that has no length
                lengths.append(len(self.loader))
        return -(-min(lengths) // (self.group or 1)) if lengths else None

    def select(self, batches: Iterator[Any], taken: int) -> Iterator[Any]:
        """Which of the `batches` that follow the first `taken` are trained on."""
        if self.limit is not None:
            batches = islice(batches, max(self.limit - taken, 0))
        return self.filter(batches, taken) if self.filter else batches

    def items(self, batches: Iterator[Any], loader: Loader | None) -> Iterator[Any]:
        """What the steps get of those."""
        batches = chain(batches)  # which, unlike some iterators, `iter` does not start over
        return loader.groups(batches, self.group) if self.group and loader else batches


class PassStart(NamedTuple):
    """Where this attempt took up the newest pass. Later places are worked out, to cost a step nothing."""

    step: int = 0
    batch: int = 0
    epoch: int | None = None
    group: int = 1  # batches in a step
    steps: int | None = None  # in the whole pass, if that is known

    def batch_at(self, step: int) -> int:
        return self.batch + (step - self.step) * self.group

    def progress(self, steps_begun: int, is_in_step: bool) -> Progress:
        text = f"{steps_begun:,} steps"
        if self.epoch is not None:
            text = f"{self.batch_at(steps_begun) // self.group:,} steps of epoch {self.epoch}"
        if is_in_step:
            text += " so far" if self.steps is None else f" so far, out of {self.steps:,}"
        return Progress(steps_begun, text)
