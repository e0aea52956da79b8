"""The cost of an empty step of a run, and of resuming late in a long epoch."""

import collections
import functools
import itertools
import logging
import multiprocessing
import random
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import torch
from harness import finish, interleave, report
from lightning.pytorch.profilers import SimpleProfiler
from torch.utils.data import DataLoader, Dataset
from torchdata.stateful_dataloader import StatefulDataLoader

from stepkeeper import Run

STEPS = 50_000  # between two looks at the clock
TIMED_SECS = 2  # the run's background threads tick several times in that
EPOCH_BATCHES, BATCH_SIZE = 100_000, 32
WORKERS, PREFETCH = 2, 2

warnings.filterwarnings("ignore", "'set_vital' is deprecated")


def repeat(take_steps: Callable[[], object]) -> int:
    """Call it for `TIMED_SECS`, and return how many steps that made."""
    count, end = 0, time.perf_counter() + TIMED_SECS
    while time.perf_counter() < end:
        take_steps()
        count += STEPS
    return count


def per_step(loop: Callable[[Run], Callable[[], object]]) -> float:
    """With all that waits on a step armed but not due. Entering and the last save are not timed."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Run(folder, {"count": 0}, time_limit_secs=3600, step_timeout_secs=600, progress=False) as run,
    ):
        run.every(print, steps=10**12, name="by steps")
        run.every(print, seconds=600, name="by time")
        run.every(print, epochs=10, name="by epochs")
        start = time.perf_counter()
        still_open = loop(run)  # so that ending it is not timed
        count = repeat(still_open)
        [recorded] = [row.count for row in run.stats.summary() if row.name == "step"]
        elapsed = time.perf_counter() - start
    assert recorded >= count - 1, recorded
    return elapsed / count


def take_steps(loop: Iterator[int]) -> None:
    for _ in itertools.islice(loop, STEPS):
        pass


def end_steps(run: Run) -> None:
    for _ in range(STEPS):
        run.end_step()


def profile_spans() -> None:
    profiler = SimpleProfiler()  # a new one, or its list of all durations would grow to its disadvantage
    for _ in range(STEPS):
        with profiler.profile("step"):
            pass


def per_profiler_span() -> float:
    start = time.perf_counter()
    count = repeat(profile_spans)
    return (time.perf_counter() - start) / count


def empty_step() -> None:
    loops = {
        "run.steps": lambda run: functools.partial(take_steps, run.steps()),
        "run.batches": lambda run: functools.partial(take_steps, run.batches(range(10**12))),
        "run.end_step": lambda run: functools.partial(end_steps, run),
    }
    peer = "a span of Lightning's SimpleProfiler"
    ours = {name: functools.partial(per_step, loop) for name, loop in loops.items()}
    times = interleave(ours | {peer: per_profiler_span}, rounds=7)
    for name in loops:
        report(
            f"an empty step of {name}", times[name], peer, times[peer], 0.25 if name == "run.steps" else None
        )


class CountedExamples(Dataset):
    """They cost nothing to load, so a replay of real data would take far longer."""

    def __init__(self) -> None:
        self.loaded_batches = multiprocessing.Value("q")

    def __len__(self) -> int:
        return EPOCH_BATCHES * BATCH_SIZE

    def __getitems__(self, indices: list[int]) -> list[int]:
        with self.loaded_batches.get_lock():
            self.loaded_batches.value += 1
        return indices


def new_loader(kind: type[DataLoader], workers: int) -> DataLoader:
    torch.manual_seed(0)
    return kind(CountedExamples(), BATCH_SIZE, shuffle=True, num_workers=workers, collate_fn=list)


class LateResume:
    """A run that is stopped 90% into its epoch. Each call resumes it for one step."""

    def __init__(self, folder: str, workers: int) -> None:
        self.folder, self.workers, self.loaded = folder, workers, 0
        self(until_step=EPOCH_BATCHES * 9 // 10)

    def __call__(self, until_step: int = 0) -> float:
        """The time from making the run to its first batch."""
        loader, first_batch = new_loader(DataLoader, self.workers), None
        start = time.perf_counter()
        with Run(self.folder, progress=False) as run:
            for _ in run.batches(loader):
                first_batch = first_batch or time.perf_counter()
                if run.step >= until_step:
                    run.request_stop()
        self.loaded = loader.dataset.loaded_batches.value
        return first_batch - start


class PeersLateResume:
    """The same with torchdata's loader alone, whose state is in a file."""

    def __init__(self, folder: str, workers: int) -> None:
        self.path, self.workers = f"{folder}/loader.pt", workers
        loader = new_loader(StatefulDataLoader, workers)
        collections.deque(itertools.islice(loader, EPOCH_BATCHES * 9 // 10), maxlen=0)
        torch.save(loader.state_dict(), self.path)

    def __call__(self) -> float:
        loader = new_loader(StatefulDataLoader, self.workers)
        start = time.perf_counter()
        loader.load_state_dict(torch.load(self.path))
        next(iter(loader))
        return time.perf_counter() - start


def late_resume(workers: int) -> None:
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        ours = LateResume(one, workers)
        times = interleave({"ours": ours, "peer": PeersLateResume(other, workers)}, rounds=7)
    what = f"resuming 90% into {EPOCH_BATCHES:,} batches, with {workers} workers"
    report(what, times["ours"], "StatefulDataLoader", times["peer"], 1)
    report(
        "batches loaded for that", ours.loaded, "the step's and the prefetch", 1 + workers * PREFETCH, 1, ""
    )


class Augmented(Dataset):
    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, index: int) -> float:
        return random.random() + np.random.rand() + torch.rand(()).item()


def per_batch(batches: Iterator[object], count: int = 2000) -> float:
    collections.deque(itertools.islice(batches, 300), maxlen=0)  # workers start, and trials end
    start = time.perf_counter()
    collections.deque(itertools.islice(batches, count), maxlen=0)
    return (time.perf_counter() - start) / count


def loader_overhead(workers: int) -> None:
    """With examples that cost next to nothing, and draw from all three global streams."""
    loader = DataLoader(Augmented(), 4, num_workers=workers)

    def through_a_run() -> float:
        with tempfile.TemporaryDirectory() as folder, Run(folder, progress=False) as run:
            return per_batch(run.batches(loader))

    times = interleave({"ours": through_a_run, "bare": lambda: per_batch(iter(loader))}, rounds=7)
    report(
        f"a batch of an augmenting DataLoader, with {workers} workers",
        times["ours"],
        "bare",
        times["bare"],
        None,
    )


if __name__ == "__main__":
    logging.getLogger("stepkeeper").setLevel(logging.ERROR)  # each stop and resume is announced
    empty_step()
    for count in (0, WORKERS):
        loader_overhead(count)
        late_resume(count)
    finish()
