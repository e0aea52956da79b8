"""The cost of `run.log`, and `status` and `report` on a run of 10 million logged steps.

The speed of a trace is in bench_stats.py.
"""

import functools
import itertools
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from harness import finish, interleave, report

from stepkeeper import Run

CALLS = 3000
LONG_RUN = 10_000_000
SPIKE = 1234.5
PARSE = "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"

# Without TensorBoard's files, which neither command reads.
TRAIN = f"""
import sys
sys.modules["tensorboard"] = None
from stepkeeper import Run

total = int(sys.argv[2])
with Run(sys.argv[1], progress=False) as run:
    for step in run.steps(total):
        run.log(loss={SPIKE} if step == total // 3 else step % 7 / 8)
"""


def logging_cost(folder: Path, kind: str, values: list[object]) -> None:
    from torch.utils.tensorboard import SummaryWriter

    loss, rate, norm = values
    with Run(folder / kind, progress=False) as run, SummaryWriter(folder / f"{kind}-peer") as writer:
        # The target is for the training thread's own processor time: the peer's waits for its queue, and
        # either side's waits for the GIL, are left out. Ours includes the step that each call belongs to.
        def ours(clock: Callable[[], float], drain: bool) -> float:
            start = clock()
            for _ in range(CALLS):
                run.log(loss=loss, rate=rate, norm=norm)
                run.end_step()
            secs = clock() - start
            run._training.recorder.metrics.flush()
            return (clock() - start if drain else secs) / CALLS

        def theirs(clock: Callable[[], float], drain: bool) -> float:
            start = clock()
            for step in range(CALLS):
                writer.add_scalar("loss", loss, step)
                writer.add_scalar("rate", rate, step)
                writer.add_scalar("norm", norm, step)
            secs = clock() - start
            writer.flush()
            return (clock() - start if drain else secs) / CALLS

        for what, clock, drain, target in (
            ("on the training thread", time.thread_time, False, 0.1),
            ("until they are in the files", time.perf_counter, True, None),
            ("processor time of the whole process, per step", time.process_time, True, None),
        ):
            contenders = {each.__name__: functools.partial(each, clock, drain) for each in (ours, theirs)}
            times = interleave(contenders)
            report(f"logging three {kind}, {what}", times["ours"], "add_scalar", times["theirs"], target)


def seconds_of(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def long_run(folder: Path) -> None:
    short, long, page = folder / "short", folder / "long", folder / "report.html"
    seconds_of("-c", TRAIN, short, 100)
    seconds_of("-c", TRAIN, long, LONG_RUN)
    times = interleave(
        {run.name: functools.partial(seconds_of, "-m", "stepkeeper", "status", run) for run in (short, long)}
    )
    report("status after 10 million steps", times["long"], "after 100", times["short"], 2)

    seconds_of("-m", "stepkeeper", "report", long, "-o", page)
    report("the page", page.stat().st_size, "the limit", 10e6, 1, "B")
    lines = [json.loads(values) for values in re.findall(r'"y":(\[[-0-9.,e]+\])', page.read_text())]
    if max(map(max, lines)) != SPIKE:
        sys.exit("the page does not show the one step whose loss is a spike")
    print("the page shows the one step whose loss is a spike")


def large_log(folder: Path, metrics: int) -> None:
    """The rows are written here, since training would take minutes to log as many."""
    seconds_of("-c", TRAIN, run := folder / f"log-of-{metrics}", 1)
    rng = random.Random(0)
    values = [json.dumps({f"train/{n}": rng.random() for n in range(metrics)})[1:] for _ in range(1000)]
    with (run / "metrics.jsonl").open("w") as file:
        for first in itertools.takewhile(lambda _: file.tell() < 1e9, itertools.count(0, len(values))):
            steps = enumerate(values, first)
            file.writelines(f'{{"step": {n}, "wall_time": {1.8e9 + n / 8}, {rest}\n' for n, rest in steps)
    command = functools.partial(seconds_of, "-m", "stepkeeper", "report", run, "-o", folder / "report.html")
    secs = interleave({"ours": command}, 3)["ours"]
    parse_secs = seconds_of("-c", PARSE, run / "metrics.jsonl")
    report(f"the report of 1 GB with {metrics} in a row", secs, "parsing it with json", parse_secs, 0.25)
    (run / "metrics.jsonl").unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        logging_cost(Path(scratch), "floats", [0.25, 1e-3, 1.5])
        logging_cost(Path(scratch), "tensors", [torch.rand(()) for _ in range(3)])
        long_run(Path(scratch))
        large_log(Path(scratch), metrics=1)
        large_log(Path(scratch), metrics=6)
    finish()
