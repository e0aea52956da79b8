"""Train on handwritten digits twice: once in peace, and once through a SIGTERM and two `kill -9`.

`train` is the program that a user writes. The rest plays the cluster, and compares the two results.
"""

import argparse
import hashlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
from digits_model import Examples, accuracy, initial_weights, load_data, train_step

from stepkeeper import Run

REPORTS = 10  # lines of progress in a whole run


def shuffled_batches(examples: Examples, rng: np.random.Generator, size: int = 32) -> list[Examples]:
    order = rng.permutation(len(examples.labels))
    batches = np.split(order, range(size, len(order), size))
    return [Examples(examples.pixels[rows], examples.labels[rows]) for rows in batches]


def train(directory: Path, epochs: int) -> None:
    training_data, held_out = load_data()
    rng = np.random.default_rng(0)
    state = {"weights": initial_weights(rng), "rng": rng}

    def evaluate(step: int) -> None:
        score = accuracy(state["weights"], held_out)
        run.log(accuracy=score)
        print(f"step {step:>6}  held-out accuracy {score:.1%}")

    with Run(directory, state, progress=False) as run:
        print(f"starting at step {run.step}, as process {os.getpid()}")
        run.every(evaluate, epochs=max(epochs // REPORTS, 1))
        for _ in run.epochs(epochs):
            for batch in run.batches(shuffled_batches(training_data, rng)):
                state["weights"], loss = train_step(state["weights"], batch)
                run.log(loss=loss)
    digest = hashlib.sha256(b"".join(array.tobytes() for array in state["weights"].values()))
    print(f"weights {digest.hexdigest()}")


def start(directory: Path, epochs: int, signals: list[signal.Signals], launcher: bool = False) -> str:
    """Run `train` as a process, signal each start of it after two reports, and return its last line."""
    command = [__file__, "--train", f"--directory={directory}", f"--epochs={epochs}"]
    if launcher:
        command = ["-m", "stepkeeper", "launch", *command]
    expected = 128 + signal.SIGTERM if signal.SIGTERM in signals else 0
    with subprocess.Popen([sys.executable, "-u", *command], stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(f"    {line}", end="", flush=True)
            if line.startswith("starting"):
                pid, reports = int(line.split()[-1]), 0
            elif (reports := reports + 1) == 2 and signals:
                print(f"  kill -{signals[0].value} {pid}", flush=True)
                os.kill(pid, signals.pop(0))
    if process.returncode != expected:
        sys.exit(f"training ended with status {process.returncode}, and not {expected}")
    return line


def compare(directory: Path, epochs: int) -> None:
    uninterrupted, preempted = directory / "uninterrupted", directory / "preempted"
    for earlier in filter(Path.exists, (uninterrupted, preempted)):
        shutil.rmtree(earlier)
    print("An uninterrupted run:", flush=True)
    expected = start(uninterrupted, epochs, [])
    print("The same run, preempted. It saves the step that it is on:", flush=True)
    start(preempted, epochs, [signal.SIGTERM])
    if sys.platform == "linux":
        print(
            "Under `stepkeeper launch`, and killed. Its newest snapshot is rescued from memory:", flush=True
        )
        ending = start(preempted, epochs, [signal.SIGKILL, signal.SIGKILL], launcher=True)
    else:
        ending = start(preempted, epochs, [])
    if ending != expected:
        sys.exit("The two runs ended on different weights.")
    print(f"Both runs ended on the same bits. They are in {directory}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", type=Path, default="runs/digits-resume")
    parser.add_argument("--epochs", type=int, default=1000)
    parser.add_argument("--train", action="store_true", help="only train, in --directory itself")
    options = parser.parse_args()
    (train if options.train else compare)(options.directory, options.epochs)
