import json
import random
from pathlib import Path

import numpy as np
from cli_support import until
from mishaps import befall, note

from stepkeeper import Run
from stepkeeper.integrations import MlflowSink, WandbSink


def main(tracker, mishaps):
    random.seed(0)
    sinks = {
        "mlflow": lambda: [MlflowSink("tests", tracking_uri="mlruns", params={"lr": 0.1})],
        "wandb": lambda: [WandbSink(project="tests")],
        None: list,
    }[tracker]()
    with Run("run", {"w": np.zeros(1)}, save_every_steps=4, snapshots=False, sinks=sinks) as run:
        for step in run.steps(12):
            if (mishap := mishaps.get(str(step))) == "SIGKILL":
                await_sinks(step)
            befall(mishap)
            run.log({"loss": step / 2, "top@1": step})
    note("result", random.random())


def await_sinks(step):
    until(
        lambda: (
            [json.loads(each.read_text())["next_step"] for each in Path("run/stats").glob("sink-*")] == [step]
        )
    )
