"""What a checkpoint stores of the run itself, under a name of its own beside the user's state."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

from stepkeeper._data import DataPosition, PositionState
from stepkeeper._history import MetricsState, Recorder
from stepkeeper._loop import JobsState, RunContext
from stepkeeper.checkpoint import RUN_STATE_NAME


class Companions(TypedDict, total=False):
    """What is kept outside the checkpoints and must stay in step with them. Only rank 0 has any."""

    metrics: MetricsState


class RunState(TypedDict):
    epoch: int
    looped: bool  # in a loop of ours, as opposed to calling `end_step`
    save_secs: float | None  # from snapshot to commit, for the next attempt's time limit
    jobs: JobsState
    position: PositionState
    companions: Companions


class StateCollector(NamedTuple):
    """The saver's `StateSource`."""

    state: Mapping[str, Any]
    context: RunContext
    position: DataPosition
    recorder: Recorder

    def collect(self, jobs: JobsState, save_secs: float | None) -> Mapping[str, Any]:
        own = RunState(
            epoch=self.context.counters.epoch,
            looped=self.position.has_looped,
            save_secs=save_secs,
            jobs=jobs,
            position=self.position.state(),
            companions={"metrics": self.recorder.state()} if self.context.leads else {},
        )
        return {**self.state, RUN_STATE_NAME: own}

    def before_commit(self) -> None:
        self.recorder.before_commit()
