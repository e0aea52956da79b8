"""Weights & Biases."""

import glob
import sys
from pathlib import Path
from typing import Any

import wandb

from stepkeeper._history import Outcome, Sink

from ._sink_process import SinkProcess
from ._wandb_log import next_step_after


class WandbSink(SinkProcess):
    """Logs to one W&B run, however often the program is restarted.

        Run("runs/first", state, sinks=[WandbSink(project="digits", config=vars(args))])

    Args:
        options: those of `wandb.init`. By default the `name` is the last part of the run's directory.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(_Client({"settings": {"program": sys.argv[0]}} | options))


class _Client(Sink):
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options

    def open(self, run_id: str, name: str) -> int | None:
        self._run = wandb.init(**{"id": run_id, "name": name, "resume": "allow"} | self._options)
        if not (self._run.offline or self._run.disabled):
            return int(self._run.step)
        own = Path(self._run.settings.sync_file)
        earlier = sorted(set(own.parent.parent.glob(f"offline-run-*/{glob.escape(own.name)}")) - {own})
        return next_step_after(earlier) if earlier else None

    def __call__(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values, step=step, commit=True)

    def close(self, outcome: Outcome) -> None:
        if outcome == "stopped":
            self._run.mark_preempting()
        self._run.finish(exit_code=int(outcome != "finished"))
        wandb.teardown()
