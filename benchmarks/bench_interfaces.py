"""Every public call and command, at its usual size and at ten times that, and the time to import.

No peer has most of these calls, so each is compared with itself: ten times the input may take at most
thirty times as long, which allows for caches and catches a quadratic call. The inputs
are shaped unlike those of the other benchmarks.
"""

import collections
import itertools
import logging
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import anyio
import numpy as np
from harness import finish, interleave, report

import stepkeeper
from stepkeeper import (
    Checkpointer,
    Coordinator,
    LooperTask,
    LooperThread,
    Run,
    StepStatsCollector,
    TensorInfo,
)

SCRATCH = tempfile.TemporaryDirectory()
NUMBERS = itertools.count()


def fresh_path(suffix=""):
    return Path(SCRATCH.name, f"{next(NUMBERS)}{suffix}")


class Watch(dict):
    """Times named calls."""

    def __call__(self, name, call, *args, **kwargs):
        start = time.perf_counter()
        result = call(*args, **kwargs)
        self[name] = time.perf_counter() - start
        return result


def stats_calls(watch, scale):
    """60 names on 3 devices, 20,000 records at the usual size."""
    stats = StepStatsCollector(capacity=1000 * scale)

    def record():
        for index in range(20_000 * scale):
            with stats.span(f"layer {index % 20}/ü", f"/device:TPU:{index % 3}"):
                pass

    watch("span", record)
    watch("summary", lambda: str(stats.summary()))
    watch("devices", stats.devices)
    watch("device_step_stats", stats.device_step_stats, "/device:TPU:1")
    message = watch("step_stats", stats.step_stats)
    for suffix in (".binpb", ".pbtxt", ".json"):
        watch(f"stats.save {suffix}", stepkeeper.stats.save, message, path := fresh_path(suffix))
        if suffix != ".json":
            watch(f"stats.load {suffix}", stepkeeper.stats.load, path)
    watch("clear", stats.clear)
    entries = {f"tensor {index}": TensorInfo(name="x") for index in range(1000 * scale)}
    watch("StringTensorInfoMap", stepkeeper.StringTensorInfoMap, entries)


def coordinator_calls(watch, scale):
    """30 threads of each kind, 300 tasks and 100 errors at the usual size."""
    coord = Coordinator()
    watch("LooperThread.loop", lambda: [LooperThread.loop(coord, 60, int) for _ in range(30 * scale)])
    plain = [threading.Thread(target=coord.wait_for_stop) for _ in range(30 * scale)]
    watch("register_thread", lambda: [(coord.register_thread(thread), thread.start()) for thread in plain])
    watch("request_stop and join", lambda: (coord.request_stop(), coord.join()))
    coord.clear_stop()
    watch("request_stop(error)", lambda: [coord.request_stop(OSError(n)) for n in range(100 * scale)])
    try:
        start = time.perf_counter()
        coord.join()
    except OSError:
        watch["join with errors"] = time.perf_counter() - start

    async def tasks():
        async with Coordinator() as coord, anyio.create_task_group() as group:
            for _ in range(300 * scale):
                group.start_soon(LooperTask(coord, 60, int).run)
            await coord.wait_for_stop_async(0)
            coord.request_stop()
            await coord.join_async()

    watch("LooperTask and join_async", anyio.run, tasks)


def mixed_state(scale):
    """Ragged layers of several dtypes, some transposed, and many plain values: 8 MB at the usual size."""
    rng = np.random.default_rng(scale)
    layers = [
        rng.random((int(rng.integers(1, 200)), 97)).astype(["f2", "f4", "f8"][n % 3])
        for n in range(180 * scale)
    ]
    return {
        "layers": [
            {"weight": layer.T if n % 5 == 0 else layer, "steps": n} for n, layer in enumerate(layers)
        ],
        "history": [{"step": n, "loss": 1 / (n + 1), "note": "ok"} for n in range(1000 * scale)],
        "vocabulary": collections.Counter({f"word{n}": n for n in range(5000 * scale)}),
    }


def checkpointer_calls(watch, scale):
    state = mixed_state(scale)
    with Checkpointer(fresh_path(), keep=None, keep_best=("loss", "min")) as checkpointer:
        watch("first save", checkpointer.save, 0, state)
        checkpointer.wait()
        watch("save", checkpointer.save, 1, state)
        watch("wait", checkpointer.wait)
        watch("restore", checkpointer.restore, state)
        watch("signature", checkpointer.signature)
        for step in range(2, 2 + 10 * scale):
            checkpointer.save(step, {"step": step}, {"loss": step % 7})
        checkpointer.wait()
        watch("Checkpointer.steps", checkpointer.steps)
        watch("best_step", checkpointer.best_step)
        watch("rewind", checkpointer.rewind, 1)


def run_calls(watch, scale):
    """5,000 logged steps, 50 short epochs and 10 jobs at the usual size. Then each command, on that run."""
    directory, state, steps = fresh_path(), mixed_state(scale), 5000 * scale
    run = watch("Run, entering", Run(directory, state, progress=False).__enter__)
    watch("every", lambda: [run.every(int, steps=1000, name=f"job {n}") for n in range(10)])
    watch(
        "log and end_step",
        lambda: [(run.log(loss=1 / (n + 1), rate=n), run.end_step()) for n in range(steps)],
    )
    watch("epochs and batches", lambda: [list(run.batches(range(99), 4)) for _ in run.epochs(50 * scale)])
    watch("steps", lambda: list(run.steps(run.step + steps)))
    watch("Run, leaving", run.__exit__, None, None, None)
    watch("Run, resuming", Run(directory, state, progress=False).__enter__).__exit__(None, None, None)
    commands = [["status"], ["inspect"], ["inspect", "--verify"], ["trace", "-o", fresh_path(".json")]]
    for command in (*commands, ["report", "-o", fresh_path(".html")]):
        line = [sys.executable, "-m", "stepkeeper", command[0], directory, *command[1:]]
        name = " ".join(["stepkeeper", *(word for word in command[:2] if word != "-o")])
        watch(name, subprocess.run, line, check=True, capture_output=True)


def import_secs(module):
    code = f"import time; start = time.perf_counter(); import {module}; print(time.perf_counter() - start)"
    return float(subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout)


def main():
    logging.getLogger("stepkeeper").setLevel(logging.ERROR)
    for calls in (stats_calls, coordinator_calls, checkpointer_calls, run_calls):
        watches = {1: [], 10: []}
        for scale in (1, 10, 1, 10, 1):
            watches[scale].append(Watch())
            calls(watches[scale][-1], scale)
        for name in watches[1][0]:
            usual, large = (min(watch[name] for watch in watches[scale]) for scale in (1, 10))
            report(f"{name}, at ten times the size", large, "usual", usual, 30)
    times = interleave(
        {module: lambda module=module: import_secs(module) for module in ("stepkeeper", "tensorflow")}, 5
    )
    report("import stepkeeper", times["stepkeeper"], "import tensorflow", times["tensorflow"], 0.1)
    finish()


if __name__ == "__main__":
    main()
