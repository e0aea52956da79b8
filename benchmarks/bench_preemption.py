"""One job through one schedule of SIGTERMs and SIGKILLs, under stepkeeper, Lightning and Hugging Face.

The time lost is that from the first step to the last, less what its steps take at that trainer's own median
pace. A killed process is started again at once. Only stepkeeper waits for its checkpoints to reach the disk.
"""

import functools
import itertools
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from signal import SIGKILL, SIGTERM, Signals

import preemption_trainers
from harness import finish, interleave, report
from preemption_trainers import CONTENDERS, PREEMPTED, TINY, digest, plain_loop

# After which step each signal comes. Two kills fall a quarter and three quarters of the way between two
# saves, as random ones do on average, and one just after a save begins. Over 3 s of steps follow a SIGTERM.
SCHEDULE = [(62, SIGKILL), (100, SIGKILL), (115, SIGTERM), (288, SIGKILL), (310, SIGTERM)]
INTO_THE_SAVE_SECS = 0.01
# Long enough for whatever a trainer does in the background to come round several times.
OVERHEAD_SECS = 2
OURS, *PEERS = CONTENDERS


@dataclass
class Attempt:
    """The monotonic times of one process."""

    launched: float
    imported: float = 0
    steps: dict[int, float] = field(default_factory=dict)  # when each ended
    sent: Signals | None = None
    signalled: float = 0
    exited: float = 0
    weights: str | None = None


def run_attempt(name: str, folder: Path, after_step: int | None, signal: Signals | None) -> Attempt:
    reading, writing = os.pipe()
    command = [sys.executable, preemption_trainers.__file__, name, folder, str(writing)]
    attempt = Attempt(time.monotonic())
    with (
        tempfile.TemporaryFile("w+") as output,
        subprocess.Popen(command, stdout=output, stderr=output, pass_fds=[writing]) as process,
        open(reading) as events,
    ):
        os.close(writing)
        for event, value, when in map(str.split, events):
            if event == "imported":
                attempt.imported = float(when)
            elif event == "weights":
                attempt.weights = value
            else:
                attempt.steps[int(value)] = float(when)
                if signal and not attempt.sent and int(value) >= after_step:
                    if after_step % PREEMPTED.save_every == 0:
                        time.sleep(INTO_THE_SAVE_SECS)
                    attempt.sent, attempt.signalled = signal, time.monotonic()
                    process.send_signal(signal)
        process.wait()
        attempt.exited = time.monotonic()
        reached_the_end = PREEMPTED.steps in attempt.steps
        if attempt.sent != signal or reached_the_end == bool(signal) or not (signal or attempt.weights):
            output.seek(0)
            sys.exit(f"{output.read()}\n{name} did not keep to the schedule at step {after_step}")
    return attempt


def account(attempts: list[Attempt]) -> dict[str, float]:
    """Where the time went. The five causes add up to the time lost."""
    gaps = [later - one for each in attempts for one, later in itertools.pairwise(each.steps.values())]
    pace = statistics.median(gaps)
    span = max(attempts[-1].steps.values()) - min(attempts[0].steps.values())
    lost = span - (PREEMPTED.steps - 1) * pace
    repeated = sum(len(each.steps) for each in attempts) - PREEMPTED.steps
    causes = {
        "  imports": sum(each.imported - each.launched for each in attempts[1:]),
        "  set-up and restore": sum(min(each.steps.values()) - pace - each.imported for each in attempts[1:]),
        "  last step to exit": sum(each.exited - max(each.steps.values()) for each in attempts[:-1]),
        "  repeated steps": repeated * pace,
    }
    to_exit = [each.exited - each.signalled for each in attempts if each.sent == SIGTERM]
    return {
        "median step, s": pace,
        "steps lost": repeated,
        "SIGTERM to exit, s": statistics.mean(to_exit),
        "time lost, s": lost,
        **causes,
        "  saves and jitter": lost - sum(causes.values()),
        "less imports, s": lost - causes["  imports"],
    }


def preempted(name: str) -> dict[str, float | str]:
    with tempfile.TemporaryDirectory() as folder:
        attempts = [run_attempt(name, Path(folder), *event) for event in [*SCHEDULE, (None, None)]]
    same = attempts[-1].weights == uninterrupted_weights(CONTENDERS[name.removesuffix(", async")].train)
    return account(attempts) | {"bit-identical": "yes" if same else "no"}


@functools.cache
def uninterrupted_weights(train: Callable) -> str:
    with tempfile.TemporaryDirectory() as folder:
        return digest(train(PREEMPTED, Path(folder), lambda step: None))


def preemptions() -> None:
    results = {name: preempted(name) for name in CONTENDERS}
    schedule = ", ".join(f"{signal.name} at {step}" for step, signal in SCHEDULE)
    print(f"{PREEMPTED.steps} steps, a save every {PREEMPTED.save_every}; {schedule}")
    print(" " * 22 + "".join(f"{name:>18}" for name in results))
    for row in results[OURS]:
        cells = (result[row] for result in results.values())
        print(
            f"{row:<22}" + "".join(format(cell, "18.3f" if type(cell) is float else ">18") for cell in cells)
        )
    for what, row, target in (
        ("time lost, imports apart", "less imports, s", 0.5),
        ("time lost, with imports", "time lost, s", None),
        ("SIGTERM to exit", "SIGTERM to exit, s", None),
    ):
        best = min(PEERS, key=lambda name, row=row: results[name][row])
        report(what, results[OURS][row], best, results[best][row], target)
    if results[OURS]["bit-identical"] != "yes":
        sys.exit("stepkeeper's preempted run did not end on the bits of its uninterrupted one")


def tiny_step_secs(train: Callable, steps: int = TINY.epoch_steps) -> float:
    """The mean, since a median would leave out whatever is paid only now and then."""
    ends = []
    with tempfile.TemporaryDirectory() as folder:
        train(TINY._replace(epoch_steps=steps), Path(folder), lambda step: ends.append(time.perf_counter()))
    return (ends[-1] - ends[0]) / (len(ends) - 1)


def overhead() -> None:
    """What each adds to a step of a plain loop. Ours is never reported below the noise of this method."""
    peers = ["Lightning", "Hugging Face"]
    trainers = {name: CONTENDERS[name].train for name in (OURS, *peers)}
    trainers |= {"plain": plain_loop, "plain again": plain_loop}
    steps = {train: round(OVERHEAD_SECS / tiny_step_secs(train)) for train in set(trainers.values())}
    timers = {name: functools.partial(tiny_step_secs, each, steps[each]) for name, each in trainers.items()}
    times = interleave(timers, rounds=5)
    added = {name: secs - times["plain"] for name, secs in times.items()}
    noise = abs(added["plain again"])
    print(
        f"a plain step takes {times['plain'] * 1e6:.1f} us, and two such loops differ by {noise * 1e6:.1f} us"
    )
    for place, name in enumerate(sorted(peers, key=added.get)):
        report("overhead per step", max(added[OURS], noise), name, added[name], None if place else 0.02)


if __name__ == "__main__":
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    preemptions()
    overhead()
    finish()
