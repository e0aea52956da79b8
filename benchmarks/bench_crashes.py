"""The wall time that crashes cost under stepkeeper, Lightning, the Hugging Face Trainer and `async_save`.

The time lost is that from the start of the first step to the end of the last, less a bare loop's. Each peer
saves at the interval that a sweep finds best for it, and stepkeeper has its defaults. With kills, stepkeeper
runs under `launch`, `async_save` under `torchrun --max-restarts`, and the others are started again at once.
With errors and SIGTERMs, each start is a fork of a process that has done the imports, so those cost nothing.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import crash_attempt
from crash_attempt import BARE, RAISE
from harness import finish, report
from trainers import CONTENDERS, OURS, Job

NEVER = 10**9
PEERS = [name for name in CONTENDERS if name != OURS]


class Size(NamedTuple):
    job: Job
    step_secs: float
    crashes: int
    quiet_secs: float  # of the run that never fails


SIZES = {
    "40MB": Size(Job((512, 2048, 1024, 10), 128, 100, 5, None), 0.05, crashes=4, quiet_secs=30),
    "1GB": Size(Job((1024, 9216, 8192, 10), 8, 25, 2, None, is_fused=True), 0.8, crashes=2, quiet_secs=120),
}
SCENARIOS = {"kills": [signal.SIGKILL], "errors and SIGTERMs": [RAISE, signal.SIGTERM]}
# The signals after which a peer loses steps. Lightning saves when a step raises, whatever it has left.
UNSAVED_BY = {name: {signal.SIGKILL} if "Lightning" in name else {signal.SIGKILL, RAISE} for name in PEERS}

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(
    ["__main__", "stepkeeper._frameworks.torch._adapter", *(each.module for each in CONTENDERS.values())]
)


class Crash(NamedTuple):
    after_step: int
    into_step: float  # as a share of a step
    signal: int


@dataclass
class Outcome:
    began: list[tuple[int, float]] = field(default_factory=list)  # the process and the time of each step
    ended: list[tuple[int, float]] = field(default_factory=list)  # the step and the time
    crashed: list[tuple[int, float]] = field(default_factory=list)  # the process and the time
    weights: str | None = None
    status: dict = field(default_factory=dict)

    @property
    def secs(self) -> float:
        return self.ended[-1][1] - self.began[0][1]

    def restart_secs(self) -> list[float]:
        """From each crash to the start of the next process's first step."""
        return [
            next(at for other, at in self.began if at > when and other != pid) - when
            for pid, when in self.crashed
        ]

    def rescued_restart_secs(self) -> list[float]:
        """Of the crashes after which a snapshot was written and restored, which takes longest."""
        firsts = [each["first_step"] for each in self.status["attempts"]]
        restarts = zip(self.restart_secs(), itertools.pairwise(firsts), strict=True)
        return [secs for secs, (before, after) in restarts if after > before]


def quietly(arguments: list, log: Path) -> None:
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    crash_attempt.attempt(*arguments)


def start(how: str, arguments: list, log: Path) -> Callable[[], bool]:
    """Return a function that says whether it still runs."""
    if how == "fork":
        process = _forks.Process(target=quietly, args=(arguments, log))
        process.start()
        return process.is_alive
    prefix = {
        "python": [],
        "launch": ["-m", "stepkeeper", "launch"],
        "torchrun": ["-m", "torch.distributed.run", "--max-restarts=99", "--master-addr=127.0.0.1"],
    }[how]
    command = [sys.executable, *prefix, crash_attempt.__file__, json.dumps(arguments)]
    with log.open("a") as output:
        child = subprocess.Popen(command, stdout=output, stderr=output)
    return lambda: child.poll() is None


def train(name: str, how: str, job: Job, step_secs: float, crashes: list[Crash]) -> Outcome:
    outcome, pending, starts = Outcome(), sorted(crashes), 0
    with tempfile.TemporaryDirectory() as scratch, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as events:
        events.bind(address := f"{scratch}/events")
        events.settimeout(0.005)
        arguments, log = [name, job, step_secs, f"{scratch}/run", address], Path(scratch, "log")
        is_running = bool
        while outcome.weights is None:
            try:
                event, value, pid, when = json.loads(events.recv(1000))
            except TimeoutError:
                if not is_running():
                    if (starts := starts + 1) > len(outcome.crashed) + 1:
                        sys.exit(f"{log.read_text()}\n{name} has failed by itself")
                    is_running = start(how, arguments, log)
                continue
            if event == "began":
                outcome.began.append((pid, when))
            elif (
                event == "weights" and outcome.ended[-1][0] == job.steps
            ):  # Hugging Face returns after a SIGTERM
                outcome.weights = value
            elif event == "ended":
                outcome.ended.append((value, when))
                if pending and value >= pending[0].after_step and pid not in dict(outcome.crashed):
                    crash = pending.pop(0)
                    time.sleep(crash.into_step * step_secs)
                    outcome.crashed.append((pid, time.monotonic()))
                    os.kill(pid, crash.signal)
        while is_running():
            time.sleep(0.01)
        if name == OURS:
            status = [sys.executable, "-m", "stepkeeper", "status", "--json", f"{scratch}/run"]
            outcome.status = json.loads(subprocess.check_output(status))
    return outcome


def schedule(size: Size, signals: list[int], seed: int) -> list[Crash]:
    """The last seconds are spared, since Hugging Face trains on for 3 s after a SIGTERM."""
    rng = random.Random(seed)
    steps = rng.sample(range(1, size.job.steps - round(4 / size.step_secs)), size.crashes)
    return [Crash(step, rng.random() * 0.9, each) for step, each in zip(steps, itertools.cycle(signals))]


def save_costs(name: str, size: Size, bare_step_secs: float) -> dict[int, float]:
    """The wall time that one save adds, by interval, up to one that leaves ample time for its write."""
    costs: dict[int, float] = {}
    for interval in (2**power for power in itertools.count(0 if size.step_secs > 0.5 else 1)):
        # The first save is left out, since it sets up buffers.
        job = size.job._replace(epoch_steps=4 * interval + 1, epochs=1, save_every=interval)
        ended = dict(train(name, "fork", job, size.step_secs, []).ended)
        costs[interval] = max((ended[job.steps] - ended[interval + 1]) / 3 - interval * bare_step_secs, 0)
        # Back to back, a save costs what its write takes, whether or not that is in the background.
        if len(costs) > 1 and interval * size.step_secs > 1.5 * max(costs.values()) + size.step_secs:
            return costs
    raise AssertionError


def best_interval(costs: dict[int, float], size: Size, unsaved_crashes: float) -> tuple[float, int]:
    """Of all intervals, the least expected loss to saves and repeated steps, and the one that has it."""

    def expected_secs(interval: int) -> float:
        cost = costs[max(each for each in costs if each <= interval)]
        saves = (size.job.steps - 1) // interval
        return saves * cost + unsaved_crashes * interval / 2 * size.step_secs

    secs, interval = min((expected_secs(each), each) for each in range(min(costs), size.job.steps + 1))
    return secs, NEVER if interval == size.job.steps else interval


def compare(label: str, scenario: str, costs: dict, bare: Outcome, runs: int) -> list[Outcome]:
    """Return stepkeeper's outcomes."""
    size, signals, is_kills = SIZES[label], SCENARIOS[scenario], scenario == "kills"
    exposure = {
        name: size.crashes * statistics.mean(each in UNSAVED_BY[name] for each in signals) for name in PEERS
    }
    best = {name: best_interval(costs[name], size, exposure[name]) for name in PEERS}
    del best[max(("Lightning", "Lightning, async"), key=best.get)]
    intervals = {OURS: None} | {name: interval for name, (_, interval) in best.items()}
    starters = {OURS: "launch", "async_save": "torchrun"}
    outcomes: dict[str, list[Outcome]] = {name: [] for name in intervals}
    for seed, (name, interval) in itertools.product(range(runs), intervals.items()):
        how = starters.get(name, "python") if is_kills else "fork"
        job = size.job._replace(save_every=interval)
        outcomes[name].append(train(name, how, job, size.step_secs, schedule(size, signals, seed)))
    lost = {name: [each.secs - bare.secs for each in own] for name, own in outcomes.items()}
    for name, own in outcomes.items():
        saves = {None: "its defaults", NEVER: "no periodic save"}.get(
            intervals[name], f"a save every {intervals[name]}"
        )
        repeated = statistics.mean(len(each.began) - size.job.steps for each in own) * size.step_secs
        restart = statistics.median(secs for each in own for secs in each.restart_secs())
        print(
            f"  {name} ({saves}): lost {', '.join(f'{secs:.1f}' for secs in lost[name])} s; "
            f"{repeated:.1f} s of steps repeated; {restart:.2f} s from a crash to the next step",
            flush=True,
        )
    if any(each.weights != bare.weights for each in outcomes[OURS]):
        sys.exit("stepkeeper did not end on the bare loop's bits")
    means = {name: statistics.mean(each) for name, each in lost.items()}
    peer = min(best, key=means.get)
    report(f"{label}, time lost to {scenario}", means[OURS], peer, means[peer], 0.2 if is_kills else 0.5)
    return outcomes[OURS]


def cold_start_secs(size: Size) -> float:
    """From a kill to the next step under plain python, with a checkpoint to resume from."""
    job = size.job._replace(epoch_steps=15, epochs=1, save_every=3)
    kills = [Crash(step, 0.9, signal.SIGKILL) for step in (5, 8, 11)]
    return statistics.median(train(OURS, "python", job, size.step_secs, kills).restart_secs())


def quiet_run(size: Size) -> None:
    job = size.job._replace(epoch_steps=round(size.quiet_secs / size.step_secs), epochs=1)
    outcome = train(OURS, "launch", job, size.step_secs, [])
    (row,) = (each for each in outcome.status["ranks"][0]["stats"] if each["name"] == "checkpoint/snapshot")
    median, longest = row["p50_secs"] * 1e3, row["max_secs"] * 1e3
    print(f"  {row['count']} snapshots, the median {median:.0f} ms, the longest {longest:.0f} ms")
    report("snapshots in a run that never fails", row["total_secs"], "the run", outcome.secs, 0.005)


def measure(label: str, runs: int) -> None:
    size = SIZES[label]
    bare = train(BARE, "fork", size.job, size.step_secs, [])
    print(
        f"{label}: {size.job.steps} steps, {bare.secs:.1f} s in a bare loop, {size.crashes} crashes",
        flush=True,
    )
    costs = {name: save_costs(name, size, bare.secs / size.job.steps) for name in PEERS}
    for name, own in costs.items():
        print(
            f"  a save of {name} costs",
            ", ".join(f"{secs:.3f} s at every {each}" for each, secs in own.items()),
        )
    launched = compare(label, "kills", costs, bare, runs)
    warm = statistics.median(secs for each in launched for secs in each.rescued_restart_secs())
    report(f"{label}, from a death to the next step", warm, "a cold start", cold_start_secs(size), 0.2)
    compare(label, "errors and SIGTERMs", costs, bare, runs)
    quiet_run(size)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=list(SIZES))
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    for label in options.sizes:
        measure(label, options.runs)
    finish()
