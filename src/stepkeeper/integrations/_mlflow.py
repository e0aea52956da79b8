"""MLflow's tracking."""

import dataclasses
import re
import time
from collections.abc import Mapping
from typing import Any

import mlflow
from mlflow.entities import Metric

from stepkeeper._history import Outcome, Sink

from ._sink_process import SinkProcess

_ID_TAG = "stepkeeper.run_id"
_MOST_PER_REQUEST = 1000
_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}


class MlflowSink(SinkProcess):
    """Logs to one MLflow run, however often the program is restarted.

        Run("runs/first", state, sinks=[MlflowSink("digits")])

    Args:
        experiment: its name. It is made if it does not exist.
        tracking_uri: by default, MLflow's own.
        name: of the run in MLflow. By default, the last part of the run's directory.
        params, tags: for that run. Parameters keep the values that they were first given.
    """

    def __init__(
        self,
        experiment: str = "Default",
        *,
        tracking_uri: str | None = None,
        name: str | None = None,
        params: Mapping[str, Any] | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        texts = {key: str(value) for key, value in (params or {}).items()}
        super().__init__(
            _Client(experiment, tracking_uri or mlflow.get_tracking_uri(), name, texts, dict(tags or {}))
        )


@dataclasses.dataclass
class _Client(Sink):
    experiment: str
    uri: str
    name: str | None
    params: dict[str, str]
    tags: dict[str, str]

    def open(self, run_id: str, name: str) -> int:
        self._client = client = mlflow.MlflowClient(self.uri)
        known = client.get_experiment_by_name(self.experiment)
        experiment = known.experiment_id if known else client.create_experiment(self.experiment)
        found = client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{run_id}'", max_results=1)
        tags = self.tags | {_ID_TAG: run_id}
        run = found[0] if found else client.create_run(experiment, tags=tags, run_name=self.name or name)
        self._id, self._waiting = run.info.run_id, list[Any]()
        client.update_run(self._id, "RUNNING")
        for key in self.params.keys() - run.data.params.keys():
            client.log_param(self._id, key, self.params[key], synchronous=True)
        # A kill may have come between two metrics of one step, so each goes on from its own last.
        self._last_steps = {each.key: each.step for each in run.to_proto().data.metrics}
        return max(self._last_steps.values(), default=0)

    def __call__(self, step: int, values: dict[str, float]) -> None:
        now = int(time.time() * 1000)
        for name, value in values.items():
            if step > self._last_steps.get(key := _key_for(name), -1):
                self._waiting.append(Metric(key, float(value), now, step))
            if len(self._waiting) == _MOST_PER_REQUEST:
                self.flush()

    def flush(self) -> None:
        if self._waiting:
            self._client.log_batch(self._id, self._waiting, synchronous=True)
            self._waiting = []

    def close(self, outcome: Outcome) -> None:
        self._client.set_terminated(self._id, _STATUSES[outcome])


def _key_for(name: str) -> str:
    """MLflow refuses a whole request for one name that has other characters, or is no plain path."""
    parts = re.sub(r"[^\w./: -]", "_", name).split("/")
    return re.sub(r"^\.\.", "__", "/".join(part if part.strip(".") else "_" for part in parts))[:250]
