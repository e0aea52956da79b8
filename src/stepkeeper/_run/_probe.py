"""A run's side of `stepkeeper check`: it trains in a scratch folder, notes hashes, and stops on cue."""

import collections
import functools
import itertools
import operator
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from stepkeeper._buckets import Location
from stepkeeper._data import fingerprint
from stepkeeper._loop import Batching
from stepkeeper.checkpoint import Pickled, digest_of_all
from stepkeeper.coordinator import StopReason

from ._saved_state import State
from ._training import Training

# The rest of a pass that is cut short is still loaded, if the whole has no more batches than this.
_MOST_DRAINED = 100
_numbers_by_plan: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)

# Holds a `ProbePlan`.
PLAN_VARIABLE = "STEPKEEPER_CHECK"


class ProbePlan(msgspec.Struct):
    run: str  # the folder that stands in for the program's own
    notes: str  # a new folder for this attempt's notes, with a file for each rank
    steps: int
    stop: tuple[int, int] | None  # the counts of steps and epochs at which to stop earlier


class ProbeNote(msgspec.Struct):
    """The hashes at one boundary."""

    step: int
    epoch: int
    entries: dict[str, str]
    pickled: list[str]  # those of the entries that are in `Pickled`
    variables: dict[str, str]
    streams: dict[str, str]
    batch: str | None
    warning: list[str]
    run: str  # the folder that the program gave
    cut_at: int | None  # how many batches of a pass were used, if its end was not reached


def scratch_for_run(directory: Location) -> tuple[Path, Probe | None] | None:
    """Under `stepkeeper check`, where a new run is kept instead. A process's first is probed."""
    if not (text := os.environ.get(PLAN_VARIABLE)):
        return None
    plan, numbers = msgspec.json.decode(text, type=ProbePlan), _numbers_by_plan[text]
    if number := next(numbers):
        return Path(plan.notes, f"run-{number}"), None
    return Path(plan.run), Probe(plan, directory)


class Probe:
    def __init__(self, plan: ProbePlan, directory: Location) -> None:
        self._plan, self._directory = plan, directory
        self._batch: str | None = None
        self._cut_at: int | None = None

    def adapt(self, batching: Batching, epochs: int | None) -> Batching:
        """Have a long pass cut short, so that there is an end of an epoch to stop at, and a later one."""
        most = max(self._plan.steps // min(epochs or 1, 3), 2) * (batching.group or 1)
        # The next pass may go on with an iterator, and a resume would not know of what was drained from it.
        drains = 0 < _length_of(batching) <= _MOST_DRAINED and not isinstance(batching.loader, Iterator)
        return batching._replace(filter=functools.partial(self._batches, most if epochs else None, drains))

    def note_boundary(self, training: Training, state: State) -> None:
        counters, unlisted = training.context.counters, training.unlisted
        assert unlisted is not None
        variables = unlisted.values_that_carry()
        note = ProbeNote(
            counters.step,
            counters.epoch,
            entries=_digests(state),
            pickled=[name for name, value in state.items() if type(value) is Pickled],
            variables=_digests(variables),
            streams=_digests(training.streams.capture()),
            batch=self._batch,
            warning=[*unlisted.findings.lines(), *unlisted.fit.misfits.values()],
            run=str(self._directory),
            cut_at=self._cut_at,
        )
        self._batch = None
        with Path(self._plan.notes, f"{training.context.team.rank}.jsonl").open("ab") as file:
            file.write(msgspec.json.encode(note) + b"\n")
        if (counters.step, counters.epoch) == self._plan.stop or counters.step >= self._plan.steps:
            training.context.stop.request(StopReason("time_limit", "stopped by stepkeeper check"))

    def _batches(self, most: int | None, drains: bool, batches: Iterator[Any], taken: int) -> Iterator[Any]:
        for count in itertools.count(taken):
            if most is not None and count >= most:
                break
            if (batch := next(batches, self)) is self:
                return
            self._batch = fingerprint(batch)
            yield batch
        # The end of a loader may shuffle or count, which a resume must get right too.
        if drains:
            collections.deque(batches, maxlen=0)
        else:
            self._cut_at = most


def _length_of(batching: Batching) -> int:
    """0 if it is not known."""
    return batching.limit or operator.length_hint(batching.loader)


def _digests(values: State) -> dict[str, str]:
    return {name: digest_of_all(value) for name, value in values.items()}
