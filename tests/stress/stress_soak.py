"""Loopers, tasks, jobs, logging and checkpoints all on: memory, threads, descriptors and disk stay flat."""

import argparse
import ctypes
import os
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import anyio
import numpy as np

from stepkeeper import Coordinator, LooperTask, LooperThread, Run
from stepkeeper.stats import StepStatsCollector, _threads

# How far the last quarter may stand above the second, as a ratio plus a constant. The first warms up.
ALLOWED = {"memory": (1.03, 2 << 20), "threads": (1, 2), "descriptors": (1, 2), "disk": (1.1, 1 << 20)}
# At their own sizes, the stores of records and of threads' names would still be filling at the end.
KEPT = 200


def disk_bytes(folder):
    """All but the metrics, which grow with the steps by design."""
    total = 0
    for root, _, names in os.walk(folder):
        for name in names:
            if not name.startswith(("metrics", "events.out.tfevents")):
                try:
                    total += os.path.getsize(os.path.join(root, name))
                except FileNotFoundError:
                    continue
    return total


def measure(folder):
    # The free memory that glibc holds on to swings by 15 MB, which is more than the growth that is allowed.
    ctypes.CDLL(None).malloc_trim(0)
    return {
        "memory": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"),
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "disk": disk_bytes(folder),
    }


def start_background_work(run):
    async def beat():
        with run.span("beat"):
            await anyio.sleep(0.001)

    async def serve():
        async with anyio.create_task_group() as group:
            for _ in range(20):
                group.start_soon(LooperTask(run.coord, 0.1, beat).run)

    def short_thread():
        thread = threading.Thread(target=run.span("short thread")(time.time))
        run.coord.register_thread(thread)
        thread.start()

    LooperThread.loop(run.coord, None, time.sleep, [0.005], name="continuous")
    LooperThread.loop(run.coord, 0.02, short_thread)
    LooperThread.loop(run.coord, 1, run.stats.summary)
    service = threading.Thread(target=anyio.run, args=[serve])
    run.coord.register_thread(service)
    service.start()


def soak(seconds, seed):
    """Train for that long, and return the samples and the number of steps."""
    rng, samples = np.random.default_rng(seed), []
    _threads.MAX_THREAD_NAMES = KEPT
    state = {"weights": np.zeros((512, 512), np.float32), "rng": rng}
    with (
        tempfile.TemporaryDirectory() as folder,
        Run(
            folder,
            state,
            save_every_secs=0.5,
            keep_best=("score", "max"),
            progress=False,
            step_timeout_secs=60,
            coord=Coordinator(stats=StepStatsCollector(KEPT)),
        ) as run,
    ):
        start_background_work(run)
        run.every(lambda step: state["weights"], seconds=0.2, then=np.linalg.norm, name="export")
        run.every(lambda step: run.log(score=rng.random()), steps=50, name="score")
        run.every(lambda step: samples.append(measure(folder)), seconds=seconds / 200, name="measure")
        deadline = time.monotonic() + seconds
        run.ignore("samples")
        for _ in run.epochs(10**9):
            for row in run.batches(rng.permutation(100)):
                with run.span("train"):
                    state["weights"][row] += rng.random(512, np.float32)
                    time.sleep(0.001)
                run.log(loss=state["weights"][row, 0], row=row)
            if time.monotonic() > deadline:
                run.finish()
    return samples, run.step


def growth(samples):
    """Per resource: its median in the second quarter and in the last, and whether that counts as flat."""
    quarter = len(samples) // 4
    for name, (ratio, slack) in ALLOWED.items():
        early, late = (
            statistics.median(each[name] for each in part)
            for part in (samples[quarter : 2 * quarter], samples[-quarter:])
        )
        yield name, early, late, late <= early * ratio + slack


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    samples, steps = soak(arguments.minutes * 60, arguments.seed)
    results = list(growth(samples))
    print(f"{steps:,} steps in {arguments.minutes:g} minutes")
    for name, early, late, flat in results:
        print(f"{name}: {early:,.0f} then {late:,.0f}, {'flat' if flat else 'GROWING'}")
    sys.exit(not all(flat for *_, flat in results))
