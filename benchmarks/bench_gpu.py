"""Training time lost per checkpoint on a GPU, and what the always-on stats cost there.

    python benchmarks/bench_gpu.py [--size gpt2|10x] [--only stats|saves] [--peer NAME] [--rounds N]

Files go to $TMPDIR. With every peer, the larger model needs a GPU of 80 GB, 100 GB of host memory, 16 GB of
disk and about ten minutes.
"""

import argparse
import contextlib
import functools
import gc
import itertools
import logging
import math
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
from gpu_savers import AsyncSave, Ours, TorchSave
from gpu_workload import SIZES, Training
from harness import finish, interleave, report

from stepkeeper import Run, StepStatsCollector

PEERS = {
    "thread, blocking": functools.partial(AsyncSave, process=False, overlap=False, threads=1),
    "thread, overlapped": functools.partial(AsyncSave, process=False, overlap=True, threads=1),
    "4 threads, overlapped": functools.partial(AsyncSave, process=False, overlap=True, threads=4),
    "process, overlapped": functools.partial(AsyncSave, process=True, overlap=True, threads=4),
}


def timed_step(training, *hook):
    """The loss is read at each step, so the host cannot hide its own work behind the GPU's queue."""
    start = time.perf_counter()
    training.step(*hook).item()
    return time.perf_counter() - start


def lost_secs(training, saver, steps):
    """From the call until the files are written, less what the steps in between take without a save."""
    calm = [timed_step(training) for _ in range(8)][2:]
    start = time.perf_counter()
    saver.save(next(steps))
    count = 0
    while not count or saver.is_busy():
        timed_step(training, saver.before_update)
        count += 1
    elapsed = time.perf_counter() - start
    calm += [timed_step(training) for _ in range(6)]
    saver.tidy()
    return elapsed - count * statistics.mean(calm)


def compare_saves(size, training, folder, rounds, peers):
    makers = {"ours": Ours} | {name: PEERS[name] for name in peers}
    savers = {name: make(training, folder / str(n)) for n, (name, make) in enumerate(makers.items())}
    steps = itertools.count()

    def sample(name, which="a later save"):
        secs = lost_secs(training, savers[name], steps)
        print(f"  {size}, {name}: {which} loses {1e3 * secs:,.1f} ms", flush=True)
        return secs

    for name in savers:
        sample(name, "the first save, which allocates and pins,")
    lost = interleave({name: functools.partial(sample, name) for name in savers}, rounds)
    for saver in savers.values():
        saver.close()
    best = min(peers, key=lost.get)
    report(f"{size}: lost per checkpoint", lost["ours"], f"async_save ({best})", lost[best], 0.5)
    plain = lost_secs(training, TorchSave(training, folder / "plain"), steps)
    report(f"{size}: lost per checkpoint", lost["ours"], "torch.save", plain, None)


def compare_stats(size, training, folder):
    """Far less than steps vary, so it is timed apart: on the host, between real steps, with cold caches."""
    step_secs = statistics.median(timed_step(training) for _ in range(9))
    always, spans = [], []
    with Run(folder / "stats", progress=False) as run:
        run.ignore("training", "always", "spans")
        for _ in range(80):
            training.step().item()
            start = time.perf_counter()
            run.end_step()
            middle = time.perf_counter()
            with run.span("part", "cuda"):
                pass
            spans.append(time.perf_counter() - middle)
            always.append(middle - start)
    report(f"{size}: always-on stats per step", statistics.mean(always[16:]), "the step", step_secs, 0.005)
    report(f"{size}: one span on the GPU", statistics.mean(spans[16:]), "the step", step_secs, None)


def compare_whole_loops(size, training, folder, rounds):
    """The same end to end, with the background threads. `bare again` is the noise."""
    count, numbers = math.ceil(2 / timed_step(training)), itertools.count()

    def bare():
        return statistics.mean(timed_step(training) for _ in range(count))

    def recorded(instrumented):
        with Run(folder / f"loop-{next(numbers)}", progress=False) as run:
            run.ignore("training", "ends")  # or the run would sample their tensors for changes
            ends = []
            for _ in run.steps(count + 1):
                with run.span("train", "cuda") if instrumented else contextlib.nullcontext():
                    loss = training.step()
                if instrumented:
                    run.log(loss=loss)
                loss.item()
                ends.append(time.perf_counter())
        return (ends[-1] - ends[0]) / count

    loops = {
        "a step in a Run": functools.partial(recorded, False),
        "the same with a span and a logged loss": functools.partial(recorded, True),
    }
    secs = interleave({"bare": bare, **loops, "bare again": bare}, rounds)
    for name in loops:
        report(f"{size}: {name}", secs[name], "bare", secs["bare"], 1.005)
    print("  " + "; ".join(f"{name}: {each / secs['bare'] - 1:+.2%}" for name, each in secs.items()))


def compare_with_profiler(size, training):
    stats = StepStatsCollector()
    for _ in range(3):
        timed_step(training)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(10):
            with stats.span("train", "cuda"):
                training.step()
        torch.cuda.synchronize()
    kernels = sum(event.device_time_total for event in profile.key_averages()) / 1e6
    ours = stats.summary()[0].total_secs
    report(f"{size}: ten steps by spans", ours, "their kernels by torch.profiler", kernels, 1.05)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--size", choices=SIZES, action="append")
    parser.add_argument("--only", choices=["stats", "saves"])
    parser.add_argument("--peer", choices=PEERS, action="append")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        return print("no CUDA device: nothing to measure")
    logging.disable(logging.INFO)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")  # for async_save's process
    store = torch.distributed.TCPStore("127.0.0.1", 0, 1, is_master=True)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    for size in (sizes := options.size or SIZES):
        training = Training(size)
        step_secs = min(timed_step(training) for _ in range(8))
        print(f"{size}: {training.parameters / 1e6:.0f} M parameters, {1e3 * step_secs:.1f} ms per step")
        with tempfile.TemporaryDirectory() as folder:
            if options.only != "saves":
                compare_stats(size, training, Path(folder))
                compare_whole_loops(size, training, Path(folder), options.rounds)
            if options.only != "stats":
                compare_saves(size, training, Path(folder), options.rounds, options.peer or PEERS)
        del training
        gc.collect()
        torch.cuda.empty_cache()
    if "gpt2" in sizes and options.only != "saves":  # last, since the profiler slows what follows
        compare_with_profiler("gpt2", Training("gpt2"))
    finish()


if __name__ == "__main__":
    main()
