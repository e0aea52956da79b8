"""Train on handwritten digits with three loopers: one trains, one writes summaries, one checkpoints."""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from digits_model import Weights, accuracy, initial_weights, load_data, random_batch, train_step

from stepkeeper import Coordinator, LooperThread, stats


class Progress(NamedTuple):
    step: int
    weights: Weights
    loss: float | None


class Job:
    def __init__(self, coord: Coordinator, directory: Path, total_steps: int) -> None:
        self.coord, self.directory, self.total_steps = coord, directory, total_steps
        self.training_data, self.held_out = load_data()
        self.rng = np.random.default_rng(0)
        # A timer that read weights while a step changed them would save a mix of two steps. So each
        # step makes new arrays and publishes them here in one assignment, and timers read this once.
        self.latest = Progress(0, initial_weights(self.rng), None)

    def train(self) -> None:
        with self.coord.stats.span("data"):
            batch = random_batch(self.training_data, self.rng)
        self.latest = Progress(self.latest.step + 1, *train_step(self.latest.weights, batch))
        if self.latest.step >= self.total_steps:
            self.coord.request_stop()

    def write_summary(self) -> None:
        step, weights, loss = self.latest
        score = accuracy(weights, self.held_out)
        with (self.directory / "summaries.jsonl").open("a") as file:
            print(json.dumps({"step": step, "loss": loss, "accuracy": score}), file=file)
        print(f"step {step:>6}  held-out accuracy {score:.1%}")

    def write_checkpoint(self) -> None:
        step, weights, _ = self.latest
        partial = self.directory / "partial.npz"
        np.savez(partial, step=step, **weights)
        partial.replace(self.directory / "checkpoint.npz")


def main(directory: Path, steps: int) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "summaries.jsonl").unlink(missing_ok=True)
    with Coordinator() as coord:
        job = Job(coord, directory, steps)
        LooperThread.loop(coord, None, job.train)
        LooperThread.loop(coord, 0.5, job.write_summary)
        LooperThread.loop(coord, 1.0, job.write_checkpoint, device="/device:DISK:0")
        coord.wait_for_stop()
    job.write_summary()
    job.write_checkpoint()
    stats.save(coord.stats.step_stats(), directory / "trace.json")
    print(f"\n{coord.stats.summary()}\n\nThe checkpoint, summaries and a Perfetto trace are in {directory}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", type=Path, default="runs/digits-loopers")
    parser.add_argument("--steps", type=int, default=30_000)
    main(**vars(parser.parse_args()))
