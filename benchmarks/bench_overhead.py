"""What stepkeeper, Lightning and the Hugging Face Trainer add to each step of a plain loop."""

import functools
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

from harness import finish, interleave, report
from trainers import CONTENDERS, OURS, Job, plain_loop

# Next to no work in a step, and no save, so that what a trainer adds stands out.
TINY = Job(widths=(1, 2), batch_size=1, epoch_steps=500, epochs=1, save_every=10**9)
# Long enough for whatever a trainer does in the background to come round several times.
OVERHEAD_SECS = 2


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
    overhead()
    finish()
