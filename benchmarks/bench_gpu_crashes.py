"""On a GPU: what the snapshots cost, and the time from a kill to the end of the next step, warm and cold."""

import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from gpu_workload import Training
from harness import finish, report

from stepkeeper import Run

QUIET_SECS = 120
KILLS = 3


def attempt(folder: Path, quiet_secs: float) -> None:
    """The first trains for `quiet_secs`, and each later one for 3 s. All but the last are killed."""
    training, notes = Training("gpt2"), folder / "notes.jsonl"
    earlier = len(notes.read_text().splitlines()) if notes.exists() else 0
    with Run(folder / "run", training.state, progress=False) as run:
        run.ignore("ends")
        ends = []
        for _ in run.steps():
            training.step().item()
            ends.append(time.monotonic())
            if len(ends) == 1 and not earlier and not quiet_secs:
                run.save()  # with no launcher there would be nothing to restore
            if ends[-1] - ends[0] > (3 if earlier else max(quiet_secs, 8)):
                rows = {row.name: row._asdict() for row in run.stats.summary()}
                with notes.open("a") as file:
                    print(json.dumps({"first": ends[0], "last": ends[-1], "rows": rows}), file=file)
                if earlier == KILLS:
                    break
                os.kill(os.getpid(), signal.SIGKILL)


def attempts(launcher: list[str], quiet_secs: float) -> list[dict]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *launcher, __file__, folder, str(quiet_secs)]
        while subprocess.run(command).returncode == -signal.SIGKILL:
            pass
        return [json.loads(line) for line in Path(folder, "notes.jsonl").read_text().splitlines()]


def restart_secs(notes: list[dict]) -> float:
    return statistics.median(later["first"] - one["last"] for one, later in itertools.pairwise(notes))


def main() -> None:
    if not torch.cuda.is_available():
        return print("skipped: no CUDA device")
    warm, cold = attempts(["-m", "stepkeeper", "launch"], QUIET_SECS), attempts([], 0)
    report(
        "from a kill to the end of the next step", restart_secs(warm), "a cold start", restart_secs(cold), 0.2
    )
    for number, each in enumerate(warm, 1):
        print(
            f"attempt {number}:",
            {name: each["rows"].get(name) for name in ("checkpoint/snapshot", "restore")},
        )
    snapshots = warm[0]["rows"]["checkpoint/snapshot"]
    report("a snapshot", snapshots["p50_secs"], "a step", warm[0]["rows"]["step"]["p50_secs"], None)
    report("all snapshots", snapshots["total_secs"], "the run", warm[0]["last"] - warm[0]["first"], 0.005)
    finish()


if __name__ == "__main__":
    if len(sys.argv) > 1:
        attempt(Path(sys.argv[1]), float(sys.argv[2]))
    else:
        main()
