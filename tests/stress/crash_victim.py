"""The program of stress_launch.py, on one rank or several. It shows in a file what it is doing."""

import hashlib
import mmap
import os
import sys
import time
from pathlib import Path

import numpy as np

from stepkeeper import Run
from stepkeeper._loop import SnapshotInterval
from stepkeeper.checkpoint import CheckpointManager, Slots
from stepkeeper.checkpoint._snapshot import _slots

PHASES = ["start-up", "a step", "a copy", "a restore", "the exit"]
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def main(folder, steps):
    with open(Path(folder, f"phase-{RANK}"), "r+b") as file:
        shown = memoryview(mmap.mmap(file.fileno(), 24)).cast("q")

    def show(phase):
        shown[1], shown[0] = PHASES.index(phase), os.getpid()

    def showing(method, phase, after):
        def call(*args):
            show(phase)
            result = method(*args)
            show(after)
            return result

        return call

    show("start-up")
    Slots.start_copy = showing(Slots.start_copy, "a copy", "a step")
    CheckpointManager.restore = showing(CheckpointManager.restore, "a restore", "start-up")
    SnapshotInterval.secs = lambda self, attempt_secs: 0.004
    if os.getpid() % 3 == 0:  # some attempts have room for only one copy
        _slots._PLENTY_FACTOR = 10**9
    rng = np.random.default_rng(RANK)
    state = {
        "shared": [np.zeros(200_000) for _ in range(4)],
        "own": np.zeros(200_000),
        "rng": rng,
        "jobs": [],
    }
    with Run(Path(folder, "run"), state, save_every_steps=97, keep=2, progress=False) as run:
        # A torn state would end on other bits too, but this names the attempt that was given it.
        if any((array != run.step).any() for array in state["shared"]):
            Path(folder, "torn").write_text(f"step {run.step}")
        shown[2] = run.step
        run.every(state["jobs"].append, steps=10, name="note")
        show("a step")
        for _ in run.steps(steps):
            for array in state["shared"]:
                array += 1
            state["own"] += (drawn := plus_sum_over_ranks(rng.random()))
            run.log(drawn=drawn)
            time.sleep(0.001)
    show("the exit")
    bits = hashlib.sha256(state["own"].tobytes() + repr(state["jobs"]).encode()).hexdigest()
    Path(folder, f"bits-{RANK}").write_text(bits)


def plus_sum_over_ranks(value):
    if RANKS == 1:
        return value
    dist.all_reduce(total := torch.tensor(value))
    return value + total.item()


if __name__ == "__main__":
    if RANKS > 1:
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
    main(sys.argv[1], int(sys.argv[2]))
