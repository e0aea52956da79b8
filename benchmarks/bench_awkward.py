"""States and folders of an awkward shape: very many items, tensors or checkpoints."""

import collections
import dataclasses
import itertools
import multiprocessing
import pickle
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from harness import finish, interleave, report

from stepkeeper import Checkpointer, Run

Transition = collections.namedtuple("Transition", "state action next_state reward")


@dataclasses.dataclass
class Sample:
    observation: np.ndarray
    reward: float
    info: dict


def timed(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def tuples_of_arrays():
    return collections.deque((np.ones(4, "f4"), n % 3, 0.5, np.ones(4, "f4"), False) for n in range(10**6))


def transitions_of_tensors():
    """As for a DQN: each next state is the following state, and an episode ends in None."""
    states = [torch.rand(1, 4) for _ in range(10_001)]
    return collections.deque(
        Transition(state, torch.tensor([[n % 2]]), following if n % 50 else None, torch.rand(1))
        for n, (state, following) in enumerate(itertools.pairwise(states))
    )


def frames():
    return [(np.full((4, 84, 84), n % 256, np.uint8), n % 6, 1.0) for n in range(20_000)]


def dataclasses_of_views():
    return [Sample(row, 1.0, {"lives": 3}) for row in np.ones((200_000, 8))]


def ragged_tokens():
    return [list(range(n % 97)) for n in range(200_000)]


def table_of_values():
    return {(n // 1000, n % 1000): np.ones(4) for n in range(300_000)}


def memory_of(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def measure_container(build):
    """In a process of its own. Pickle only fills memory, while we also write, sync, read and verify."""
    before = memory_of("VmRSS")
    value = build()
    size, built = memory_of("VmRSS") - before, memory_of("VmRSS")
    steps = itertools.count()
    with tempfile.TemporaryDirectory() as folder, Checkpointer(folder, keep=1) as checkpointer:

        def save():
            checkpointer.save(next(steps), {"value": value})
            checkpointer.wait()

        def ours():
            return timed(save) + timed(checkpointer.restore, {"value": type(value)()})

        save()
        saving = memory_of("VmHWM") - built
        ours()
        restoring = memory_of("VmHWM") - built
        times = interleave(
            {"ours": ours, "pickle": lambda: timed(lambda: pickle.loads(pickle.dumps(value)))}, 3
        )
    return times, size, saving, restoring


def long_containers():
    for build in (
        tuples_of_arrays,
        transitions_of_tensors,
        frames,
        dataclasses_of_views,
        ragged_tokens,
        table_of_values,
    ):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            times, size, saving, restoring = pool.apply(measure_container, [build])
        name, is_judged = build.__name__.replace("_", " "), build is tuples_of_arrays
        report(
            f"{name}, saved and restored", times["ours"], "pickle", times["pickle"], 1 if is_judged else None
        )
        report("  extra memory of a save", saving, "its size", size, 2, "B")
        report("  and with a restored copy", restoring, "its size", size, 2 if is_judged else None, "B")


def many_checkpoints(**retention):
    """Saves to a new folder and to a full one take turns. The mean counts the rare listing too."""
    steps, state = itertools.count(), {"weights": np.ones(1000)}

    def save(checkpointer):
        checkpointer.save(step := next(steps), state, {"loss": 1 / (step + 1)})
        checkpointer.wait()

    with tempfile.TemporaryDirectory() as folder, Checkpointer(f"{folder}/full", **retention) as full:
        while next(steps) % 100 or len(full.steps()) < 3000:
            save(full)
        early, late = [], []
        for turn in range(30):
            with Checkpointer(f"{folder}/{turn}", **retention) as new:
                save(new)
                early += [timed(save, new) for _ in range(21)]
            late += [timed(save, full) for _ in range(21)]
    what = f"a save beside 3,000 checkpoints, with {retention}"
    report(what, statistics.mean(late), "the first saves", statistics.mean(early), 1.25)


def many_tensors():
    torch.set_num_threads(1)
    layers = [torch.nn.TransformerEncoderLayer(8, 2, 16) for _ in range(417)]
    model, steps = torch.nn.Sequential(*layers), itertools.count()
    sources = list(model.state_dict().values())
    targets = [each.clone() for each in sources]
    with tempfile.TemporaryDirectory() as folder, Checkpointer(folder, keep=1) as checkpointer:

        def ours():
            secs = timed(checkpointer.save, next(steps), {"model": model})
            checkpointer.wait()
            return secs

        def bare():
            return timed(lambda: torch._foreach_copy_(targets, list(model.state_dict().values())))

        times = interleave({"ours": ours, "bare": bare, "state_dict": lambda: timed(model.state_dict)}, 41)
    what = f"the stall for {len(sources):,} small tensors"
    report(what, times["ours"], "state_dict()", times["state_dict"], 1.3)
    report(what, times["ours"], "state_dict() and one call that copies them", times["bare"], None)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    model(torch.rand(1, 8)).sum().backward()
    optimizer.step()
    with (
        tempfile.TemporaryDirectory() as folder,
        Run(folder, {"model": model, "optimizer": optimizer}) as run,
    ):
        optimizer.zero_grad()

        def in_a_run():
            run.save()
            secs = timed(run.end_step)
            run._training.checkpoints.written.wait()
            return secs

        both = lambda: timed(lambda: (model.state_dict(), optimizer.state_dict()))  # noqa: E731
        times = interleave({"ours": in_a_run, "state_dict": both}, 21)
    report(
        "the same in a Run, with AdamW", times["ours"], "both state_dict() calls", times["state_dict"], None
    )


if __name__ == "__main__":
    long_containers()
    many_checkpoints(keep=None)
    many_checkpoints(keep_every=3, keep_best=("loss", "min"))
    many_tensors()
    finish()
