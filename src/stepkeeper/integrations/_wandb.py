"""Weights & Biases."""

from typing import Any

import wandb

from stepkeeper._history import Outcome, Sink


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
        self._run = wandb.init(**defaults | self._options)
        return None if self._run.offline or self._run.disabled else int(self._run.step)

    def __call__(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values, step=step, commit=True)

    def close(self, outcome: Outcome) -> None:
        run, self._run = self._run, None
        if outcome == "stopped":
            run.mark_preempting()
        run.finish(exit_code=int(outcome != "finished"))
