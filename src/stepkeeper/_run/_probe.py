"""A run's side of `stepkeeper check`: it trains in a scratch folder, notes hashes, and stops on cue."""

import os
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from stepkeeper._data import fingerprint
from stepkeeper._loop import Batching
from stepkeeper.checkpoint import Pickled, digest_of_all
from stepkeeper.coordinator import StopReason

from ._saved_state import State
from ._training import Training

# Holds a `ProbePlan`.
PLAN_VARIABLE = "STEPKEEPER_CHECK"


class ProbePlan(msgspec.Struct):
    run: str  # the folder that stands in for the program's own
    notes: str  # a new folder for this attempt's notes, with a file for each rank
    steps: int
    stop: tuple[int, int] | None  # the counts of steps and epochs at which to stop earlier

    @property
    def steps_per_epoch(self) -> int:
        """Longer epochs are cut short, so that there is an end of one to stop at, and a later one."""
        return max(self.steps // 3, 2)


class ProbeNote(msgspec.Struct):
    """The hashes at one boundary."""

    step: int
    epoch: int
    entries: dict[str, str]
    pickled: list[str]  # of those
    variables: dict[str, str]
    streams: dict[str, str]
    batch: str | None
    warning: list[str]


def scratch_for_run() -> tuple[Path, "Probe | None"] | None:
    """Under `stepkeeper check`, where a new run is kept instead. A process's first is probed."""
    if not (text := os.environ.get(PLAN_VARIABLE)):
        return None
    plan = msgspec.json.decode(text, type=ProbePlan)
    notes = Path(plan.notes, f"{os.environ.get('RANK', '0')}.jsonl")
    if notes.exists():
        return Path(tempfile.mkdtemp(dir=plan.notes)), None
    notes.touch()
    return Path(plan.run), Probe(plan, notes)


class Probe:
    def __init__(self, plan: ProbePlan, notes: Path) -> None:
        self._plan, self._notes = plan, notes
        self._batch: str | None = None

    def adapt(self, batching: Batching, is_in_epochs: bool) -> Batching:
        most = self._plan.steps_per_epoch * (batching.group or 1)
        if is_in_epochs and (batching.limit is None or batching.limit > most):
            batching = batching._replace(limit=most)
        return batching._replace(tap=self._note_batch)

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
        )
        self._batch = None
        with self._notes.open("ab") as file:
            file.write(msgspec.json.encode(note) + b"\n")
        if (counters.step, counters.epoch) == self._plan.stop or counters.step >= self._plan.steps:
            training.context.stop.request(StopReason("time_limit", "stopped by stepkeeper check"))

    def _note_batch(self, batch: Any) -> Any:
        self._batch = fingerprint(list(batch) if isinstance(batch, list) else batch)
        return batch


def _digests(values: State) -> dict[str, str]:
    return {name: digest_of_all(value) for name, value in values.items()}
