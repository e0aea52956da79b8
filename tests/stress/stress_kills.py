"""SIGKILL a run at random instants, again and again: no saved step may be lost, and no state torn."""

import argparse
import collections
import copy
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from stepkeeper import Run
from stepkeeper.checkpoint import Checkpointer, CheckpointError

KILLS_PER_DIRECTORY = 50
FORK = multiprocessing.get_context("fork")  # a fresh interpreter would spend most of its life importing


def fresh_state():
    weights = {"large": np.zeros(400_000), "small": np.zeros(3, np.float32)}
    return {"weights": weights, "moments": np.zeros(100), "rng": np.random.default_rng(0), "count": 0}


def train_step(state):
    for array in (*state["weights"].values(), state["moments"]):
        array += state["rng"].random()
    state["count"] += 1


def bits(state):
    arrays = (*state["weights"].values(), state["moments"])
    return [array.tobytes() for array in arrays], state["rng"].bit_generator.state, state["count"]


def train(directory, keep, begun):
    state = fresh_state()
    with Run(directory, state, save_every_steps=1, keep=keep, progress=False) as run:
        for step in run.steps():
            begun.value = step
            train_step(state)
            if not multiprocessing.parent_process().is_alive():
                break


def kill_once(directory, keep, rng):
    """Return the step that must have survived."""
    begun = FORK.RawValue("q", -1)
    process = FORK.Process(target=train, args=(directory, keep, begun))
    process.start()
    # Most kills wait for the loop. The others land in the start, the tidying up and the restore.
    patience = time.monotonic() + rng.choice([0, 30, 30, 30])
    while begun.value < 0 and process.is_alive() and time.monotonic() < patience:
        time.sleep(0.001)
    time.sleep(rng.uniform(0, 0.05))
    seen = Checkpointer(directory / "checkpoints").steps()
    process.kill()
    process.join()
    assert process.exitcode == -9, f"the run ended by itself, with status {process.exitcode}"
    # Each save waits for the one before it, so only the last one can be unfinished.
    return max([begun.value - 1, *seen])


def check(folder, keep, durable, reference):
    """Check every checkpoint against an uninterrupted run, and move `reference` on to the oldest."""
    checkpointer = Checkpointer(folder)
    steps = checkpointer.steps()
    assert max(steps, default=0) >= durable, f"step {durable} was lost: there are {steps}"
    names = sorted(path.name for path in folder.glob("*step-*"))
    # Retention ends each write, so a surplus is left only by writes that were killed just before it.
    assert len(steps) <= keep + 5, f"retention fell behind: {steps}"
    assert len(names) <= len(steps) + 1, f"orphans: {names}"
    assert not any(name.startswith("damaged") for name in names), f"set aside: {names}"
    expected = reference
    for step in steps:
        while expected["count"] < step:
            train_step(expected)
        state = fresh_state()
        checkpointer.restore(state, step)
        assert bits(state) == bits(expected), f"step {step} is torn"
        expected = copy.deepcopy(expected)
    return max(steps, default=0)


def stress(scratch, runs, seed):
    rng, counts = random.Random(seed), collections.Counter()
    with Run(scratch / "warm", fresh_state(), progress=False) as run:  # imports all that a run needs
        list(run.steps(1))
    for number in range(runs):
        if number % KILLS_PER_DIRECTORY == 0:
            directory, keep, reference, newest = scratch / str(number), rng.choice([1, 2]), fresh_state(), 0
        try:
            durable = max(newest, kill_once(directory, keep, rng))
            newest = check(directory / "checkpoints", keep, durable, reference)
        except (AssertionError, CheckpointError) as error:
            counts["failed"] += 1
            print(f"kill {number}: {error}")
        counts.update(path.name.split("-")[0][1:] for path in directory.glob("checkpoints/.*-step-*"))
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        found = stress(Path(folder), options.runs, options.seed)
    print(
        f"{found['failed']} of {options.runs} kills failed; {found['partial']} left a write half done, "
        f"and {found['deleting']} a deletion"
    )
    sys.exit(bool(found["failed"]))
