"""What stepkeeper, Lightning and the Hugging Face Trainer add to each step of a plain loop."""

import contextlib
import functools
import gc
import itertools
import logging
import math
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
from harness import finish, interleave, report
from torch.optim.optimizer import _global_optimizer_post_hooks
from trainers import CONTENDERS, Job, Model, plain_loop, prepare, shuffled, train_step

from stepkeeper import Run
from stepkeeper._frameworks.torch import _indexed

# Next to no work in a step, and no save, so that what a trainer adds stands out.
TINY = Job(widths=(1, 2), batch_size=1, epoch_steps=500, epochs=1, save_every=10**9)
# Long enough for whatever a trainer does in the background to come round several times.
OVERHEAD_SECS = 2
TURNS, WARM_UP_TURNS, TURN_STEPS = 3000, 300, 50


def tiny_step_secs(train: Callable, steps: int = TINY.epoch_steps) -> float:
    """The mean, since a median would leave out whatever is paid only now and then."""
    ends = []
    with tempfile.TemporaryDirectory() as folder:
        train(TINY._replace(epoch_steps=steps), Path(folder), lambda step: ends.append(time.perf_counter()))
    return (ends[-1] - ends[0]) / (len(ends) - 1)


def background_secs() -> float:
    return time.process_time() - time.thread_time()


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Without what an open run adds to every loader and optimizer in the process."""
    hooks = _global_optimizer_post_hooks.copy()
    _global_optimizer_post_hooks.clear()
    _indexed.uninstall()
    yield
    _indexed.install()
    _global_optimizer_post_hooks.update(hooks)


class Turns:
    """After each turn of steps in our loop, takes as many in a plain one, and notes the difference."""

    def __init__(self, model: Model, optimizer: torch.optim.Optimizer, loader: Iterable) -> None:
        self._model, self._optimizer, self._batches = model, optimizer, iter(loader)
        self._steps, self._start = 0, time.thread_time()
        self.differences: list[float] = []
        self.background: list[float] = []

    def note_step(self) -> None:
        self._steps += 1
        if self._steps % TURN_STEPS == 0:
            ours = time.thread_time() - self._start
            self.differences.append((ours - self._plain_turn()) / TURN_STEPS)
            self.background.append(background_secs())
            self._start = time.thread_time()

    def _plain_turn(self) -> float:
        with plain_torch():
            start = time.thread_time()
            for batch in itertools.islice(self._batches, TURN_STEPS):
                train_step(self._model, self._optimizer, batch)
            return time.thread_time() - start


def added_by_us() -> tuple[float, float]:
    """To a step, and the standard error of that. Two whole loops would differ by more than we add.

    The background threads' processor time is all charged to our turns, though half falls in the others.
    """
    model, optimizer, examples = prepare(job := TINY._replace(epoch_steps=TURN_STEPS * TURNS))
    loader, turns = shuffled(examples, job), Turns(model, optimizer, shuffled(examples, job))
    gc.freeze()  # or a collection would look through all examples, in whichever turn it falls
    state = {"model": model, "optimizer": optimizer}
    with tempfile.TemporaryDirectory() as folder, Run(folder, state, progress=False) as run:
        run.ignore("turns")
        for batch in run.batches(loader):
            train_step(model, optimizer, batch)
            turns.note_step()
    differences = turns.differences[WARM_UP_TURNS:]
    mean = statistics.mean(differences)
    background = (turns.background[-1] - turns.background[WARM_UP_TURNS - 1]) / len(differences) / TURN_STEPS
    print(f"we add {mean * 1e6:.2f} us on the training thread, and {background * 1e6:.2f} us on the others")
    return mean + background, statistics.stdev(differences) / math.sqrt(len(differences))


def overhead() -> None:
    ours, error = added_by_us()
    peers = ["Lightning", "Hugging Face"]
    trainers = {name: CONTENDERS[name].train for name in peers} | {"plain": plain_loop}
    steps = {train: round(OVERHEAD_SECS / tiny_step_secs(train)) for train in trainers.values()}
    timers = {name: functools.partial(tiny_step_secs, each, steps[each]) for name, each in trainers.items()}
    times = interleave(timers, rounds=5)
    added = {name: times[name] - times["plain"] for name in peers}
    print(f"a plain step takes {times['plain'] * 1e6:.1f} us")
    print(f"the standard error of our figure is {error * 1e6:.2f} us")
    for place, name in enumerate(sorted(peers, key=added.get)):
        report("overhead per step", ours, name, added[name], None if place else 0.01)


if __name__ == "__main__":
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    overhead()
    finish()
