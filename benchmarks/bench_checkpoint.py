"""Checkpoints against torch.save, torch.distributed.checkpoint (DCP) and Orbax."""

import argparse
import contextlib
import functools
import gc
import itertools
import os
import shutil
import tempfile
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import torch
import torch.distributed.checkpoint as dcp
from harness import finish, interleave, report
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from stepkeeper.checkpoint import Checkpointer

SIZES = {"10MB": 10_000_000, "2GB": 2_000_000_000}
LAYOUTS = {"large": (2, 4), "small": (100, 100)}  # blocks, and tensors in each
CORES = len(os.sched_getaffinity(0))

steps = itertools.count()


def build_model(nbytes, blocks, tensors):
    elements = nbytes // 4 // (blocks * tensors)
    return torch.nn.ModuleList(
        torch.nn.ParameterList(torch.rand(elements) for _ in range(tensors)) for _ in range(blocks)
    )


def timed(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def settle(folder):
    """Delete what was written, so that no contender pays for another's files."""
    for path in folder.glob("[!.]*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    descriptor = os.open(folder, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


class Case:
    """One model. Each contender starts a save and returns the call that waits for its end."""

    def __init__(self, label, model, folder, rounds):
        self.label, self.model, self.folder, self.rounds = label, model, folder, rounds
        self.nbytes = sum(each.nbytes for each in model.parameters())
        self.checkpointer = Checkpointer(folder, keep=None)

    def change(self):
        """We would not write an unchanged array again."""
        for each in self.model.parameters():
            each.detach().numpy()[0] += 1

    def ours(self):
        self.checkpointer.save(next(steps), {"model": self.model})
        return self.checkpointer.wait

    def torch_save(self, durable=False):
        with (self.folder / "model.pt").open("wb") as file:
            torch.save(self.model.state_dict(), file)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        return lambda: None

    def dcp(self, stager=None):
        state = self.model.state_dict()
        return dcp.async_save(state, checkpoint_id=self.folder / "dcp", async_stager=stager).result

    def orbax(self, checkpointer):
        arrays = {key: tensor.numpy() for key, tensor in self.model.state_dict().items()}
        checkpointer.save(self.folder / "orbax", arrays)
        return checkpointer.wait_until_finished

    def stall(self, start):
        began = time.perf_counter()
        wait = start()
        stall = time.perf_counter() - began
        wait()
        settle(self.folder)
        return stall

    def whole(self, start):
        seconds = timed(lambda: start()())
        settle(self.folder)
        return seconds

    def medians(self, measure, contenders, rounds=None):
        def change_and_measure(start):
            self.change()
            return measure(start)

        calls = {name: functools.partial(change_and_measure, start) for name, start in contenders.items()}
        return interleave(calls, rounds or self.rounds)

    def report(self, what, *figures, **options):
        report(f"{self.label}, {what}", *figures, **options)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def extra_memory(case):
    """The highest resident size over the first saves. Returns the first one's stall."""
    gc.collect()
    before = resident_bytes()
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    first = case.stall(case.ours)
    case.medians(case.stall, {"ours": case.ours}, case.rounds - 1)
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    case.report(
        f"extra memory in {case.rounds} saves", peak - before, "the state", case.nbytes, 1.1, unit="B"
    )
    return first


def stall_against_peers(case, first, slow_rounds):
    options = StagingOptions(
        use_pinned_memory=False, use_shared_memory=False, use_async_staging=False, use_non_blocking_copy=False
    )
    with contextlib.closing(DefaultStager(options)) as stager, ocp.StandardCheckpointer() as orbax:
        cached = functools.partial(case.dcp, stager)
        case.stall(cached)
        found = case.medians(case.stall, {"ours": case.ours, "DCP": case.dcp})
        case.report("stall", found["ours"], "DCP async_save", found["DCP"], 0.5)
        case.report("stall of the first save", first, "DCP async_save", found["DCP"], None)
        others = {
            "DCP's cached stager": cached,
            "torch.save": case.torch_save,
            "Orbax": lambda: case.orbax(orbax),
        }
        found = case.medians(case.stall, {"ours": case.ours} | others, slow_rounds)
    for peer in others:
        case.report("stall", found["ours"], peer, found[peer], None)


def stall_against_a_bare_copy(case):
    sources = [each.detach() for each in case.model.parameters()]
    targets = [each.clone() for each in sources]
    pairs = [(target.numpy(), source.numpy()) for target, source in zip(targets, sources, strict=True)]

    def with_torch():
        torch._foreach_copy_(targets, sources)
        return lambda: None

    def with_threads():
        shares = [pairs[core::CORES] for core in range(CORES)]
        threads = [threading.Thread(target=lambda s=s: [np.copyto(*pair) for pair in s]) for s in shares]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return lambda: None

    found = case.medians(case.stall, {"ours": case.ours, "torch": with_torch, "threads": with_threads})
    case.report("stall", found.pop("ours"), "the fastest copy into warm memory", min(found.values()), 1.1)


def save_and_restore(case):
    found = case.medians(case.whole, {"ours": case.ours, "torch": lambda: case.torch_save(durable=True)})
    case.report("save to durable", found["ours"], "torch.save + fsync", found["torch"], 1)
    case.ours()()
    case.torch_save(durable=True)
    restores = {
        "ours": lambda: case.checkpointer.restore({"model": case.model}),
        "torch": lambda: case.model.load_state_dict(torch.load(case.folder / "model.pt")),
    }
    for restore in restores.values():
        restore()  # both then read from the page cache
    found = case.medians(timed, restores)
    case.report("verified restore", found["ours"], "torch.load + load_state_dict", found["torch"], 1)
    settle(case.folder)


def save_and_delete_the_last(case):
    """The steady state of a run, where each save also removes an old checkpoint."""
    folder = case.folder / "rolling"
    with Checkpointer(folder, keep=1) as checkpointer:

        def ours():
            checkpointer.save(next(steps), {"model": case.model})
            checkpointer.wait()

        def theirs():
            case.torch_save(durable=True)
            (case.folder / "model.pt").replace(case.folder / "last.pt")

        ours(), theirs()
        found = case.medians(timed, {"ours": ours, "torch": theirs})
    case.report("save and delete the last", found["ours"], "torch.save + fsync + rename", found["torch"], 1)
    settle(case.folder)


def training_during_a_write(case):
    """Steps of small operations on one core: each takes the GIL back many times, so it is the worst case."""
    torch.set_num_threads(1)
    layer, batch = torch.nn.Linear(64, 64), torch.rand(32, 64)

    def step():
        layer(batch).square().mean().backward()

    alone, during, longest, is_large = [], [], [], case.nbytes > 1e9
    for _ in range(case.rounds):
        alone += [timed(step) for _ in range(2000)]
        case.change()
        waiter = threading.Thread(target=case.ours())
        waiter.start()
        first = len(during)
        while waiter.is_alive():
            during.append(timed(step))
        longest.append(max(during[first:], default=0))
        settle(case.folder)
    torch.set_num_threads(CORES)
    case.report(
        "mean step during a write", np.mean(during), "with none", np.mean(alone), 1.2 if is_large else None
    )
    case.report("longest step during a write", np.median(longest), "allowed", 0.01, 1 if is_large else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, action="append")
    parser.add_argument("--layout", choices=LAYOUTS, action="append")
    parser.add_argument("--folder", help="where to write (default: the temporary folder); use a real disk")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    for size, layout in itertools.product(options.size or SIZES, options.layout or LAYOUTS):
        quick = (size, layout) == ("10MB", "large")
        model = build_model(SIZES[size], *LAYOUTS[layout])
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            case = Case(f"{size} in {layout} tensors", model, Path(folder), 21 if quick else 3)
            with case.checkpointer:
                first = extra_memory(case)
                if layout == "large":
                    stall_against_a_bare_copy(case)
                save_and_restore(case)
                save_and_delete_the_last(case)
                training_during_a_write(case)
                stall_against_peers(case, first, 9 if quick else 1)
    finish()


if __name__ == "__main__":
    main()
