"""The cost of an empty step of a run, and of resuming late in a long epoch."""

import functools
import itertools
import logging
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator

from harness import finish, interleave, report
from lightning.pytorch.profilers import SimpleProfiler
from torch.utils.data import DataLoader, Dataset
from torchdata.stateful_dataloader import StatefulDataLoader

from stepkeeper import Run

STEPS = 50_000  # between two looks at the clock
TIMED_SECS = 2  # the run's background threads tick several times in that
EPOCH_BATCHES, BATCH_SIZE = 5_000, 32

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
    """They cost nothing to load, so a replay of real data takes far longer."""

    loaded = 0

    def __len__(self) -> int:
        return EPOCH_BATCHES * BATCH_SIZE

    def __getitem__(self, index: int) -> int:
        self.loaded += 1
        return index


class LateResume:
    """A run that is stopped late in its epoch. Each call resumes it for one step."""

    def __init__(self, folder: str, loader_class: type[DataLoader]) -> None:
        self.folder, self.loader_class = folder, loader_class
        self.replayed = 0
        self(until_step=EPOCH_BATCHES * 9 // 10)

    def __call__(self, until_step: int = 0) -> float:
        """The time from making the run to its first batch."""
        examples, first_batch = CountedExamples(), None
        loader = self.loader_class(examples, batch_size=BATCH_SIZE, shuffle=True)
        start = time.perf_counter()
        with Run(self.folder, progress=False) as run:
            for _ in run.batches(loader):
                if first_batch is None:
                    first_batch, self.replayed = time.perf_counter(), examples.loaded // BATCH_SIZE - 1
                if run.step >= until_step:
                    run.request_stop()
        return first_batch - start


def late_resume() -> None:
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        stateful, plain = LateResume(one, StatefulDataLoader), LateResume(other, DataLoader)
        times = interleave({"stateful": stateful, "plain": plain}, rounds=7)
    what = f"resuming 90% into an epoch of {EPOCH_BATCHES:,} batches, with a state_dict"
    report(what, times["stateful"], "without", times["plain"], None)
    print(f"batches replayed: {stateful.replayed:,} with a state_dict, {plain.replayed:,} without  target 0")
    if stateful.replayed:
        sys.exit("missed: a loader with a state_dict was replayed")


if __name__ == "__main__":
    logging.getLogger("stepkeeper").setLevel(logging.ERROR)  # each stop and resume is announced
    empty_step()
    late_resume()
    finish()
