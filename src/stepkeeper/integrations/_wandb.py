"""Weights & Biases."""

import glob
from pathlib import Path
from typing import Any

import wandb

from stepkeeper._history import Outcome, Sink

from ._wandb_log import next_step_after

_FINISH_SECS = 20


class WandbSink(Sink):
    """Logs to one W&B run, however often the program is restarted.

        Run("runs/first", state, sinks=[WandbSink(project="digits", config=vars(args))])

    Args:
        options: those of `wandb.init`. By default the `name` is the last part of the run's directory.
    """

    def __init__(self, **options: Any) -> None:
        self._options = options
        self._run: Any = None

    def open(self, run_id: str, name: str) -> int | None:
        if self._run is not None:
            self.close("failed")
        defaults = {"id": run_id, "name": name, "resume": "allow", "reinit": "create_new"}
        settings = wandb.Settings(finish_timeout=_FINISH_SECS)  # or with no network the process never ends
        self._run = wandb.init(**defaults | {"settings": settings} | self._options)
        if not (self._run.offline or self._run.disabled):
            return int(self._run.step)
        own = Path(self._run.settings.sync_file)
        earlier = sorted(set(own.parent.parent.glob(f"offline-run-*/{glob.escape(own.name)}")) - {own})
        return next_step_after(earlier) if earlier else None

    def __call__(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values, step=step, commit=True)

    def close(self, outcome: Outcome) -> None:
        run, self._run = self._run, None
        if outcome == "stopped":
            run.mark_preempting()
        run.finish(exit_code=int(outcome != "finished"))
