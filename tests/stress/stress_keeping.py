"""Random saves, restarts with other arguments, divergence, I/O errors and kills, against a model.

After every attempt, the newest sound checkpoint, the best and the milestones must be there and whole.
The model hears of a commit from the rename itself, and knows nothing of how retention is done.
"""

import argparse
import collections
import errno
import io
import json
import logging
import os
import random
import signal
import sys
import tempfile
import threading
import traceback
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stepkeeper import Checkpointer, Run

DISK_CALLS = ("mkdir", "open", "pwrite", "fsync", "rename", "unlink", "rmdir", "listdir", "stat")
RULES = [None, ("loss", "min"), ("loss", "max"), ("score", "max")]
ATTEMPTS = 8


class Save(NamedTuple):
    step: int
    is_sound: bool
    metrics: dict


class Plan(NamedTuple):
    options: dict
    resume: bool | int
    saves: list  # for a Run, every step that it takes
    error_rate: float
    killed_at_call: int | None


def state_of(save):
    weights = np.full(64, save.step, np.float32)
    weights[7] = save.step if save.is_sound else np.nan
    return {"weights": weights, "mask": np.array([0, -np.inf])}


def plan_attempt(rng, model, uses_run):
    options = {
        "keep": rng.choice([1, 1, 2, 3, 3, 3, None]),
        "keep_best": rng.choice(RULES),
        "keep_every": rng.choice([None, None, 3, 5]),
    }
    step, resume = max(model.saved, default=0), True
    is_sound = step == 0 or model.saved[step].is_sound
    if uses_run and not is_sound and rng.random() < 0.7:
        step = resume = model.last_sound()
        is_sound = True
    saves = []
    for _ in range(rng.randint(1, 8)):
        step += 1 if uses_run else rng.choice([1, 1, 2, 3])
        if model.saved and rng.random() < 0.2:  # the first checkpoint has none to be compared with
            is_sound = not is_sound and not uses_run
        saves.append(Save(step, is_sound, {"loss": rng.random(), "score": rng.random()}))
    killed_at_call = rng.choice([None, rng.randrange(50 * len(saves))])
    return Plan(options, resume, saves, rng.choice([0, 0.004, 0.02]), killed_at_call)


def make_disk_unreliable(plan, rng, tell):
    calls, lock = iter(range(10**9)), threading.RLock()

    def unreliable(name, function):
        def call(*args, **kwargs):
            with lock:
                if next(calls) == plan.killed_at_call:
                    os.kill(os.getpid(), signal.SIGKILL)
                if rng.random() < plan.error_rate:
                    code = rng.choice([errno.EIO, errno.ENOSPC, errno.ESTALE])
                    raise OSError(code, os.strerror(code))
                result = function(*args, **kwargs)
                if name == "rename" and Path(args[0]).name.startswith(".partial-"):
                    tell(Path(args[1]).name)
                return result

        return call

    for name in DISK_CALLS:
        setattr(os, name, unreliable(name, getattr(os, name)))
    io.open = unreliable("open", io.open)


def save_with_checkpointer(folder, plan, begin_faults):
    with Checkpointer(folder / "checkpoints", **plan.options) as checkpointer:
        checkpointer.rewind(plan.saves[0].step - 1)
        begin_faults()
        for save in plan.saves:
            checkpointer.save(save.step, state_of(save), save.metrics)


def save_with_run(folder, plan, begin_faults):
    state = state_of(Save(0, True, {}))
    with Run(folder, state, save_every_steps=2, resume=plan.resume, progress=False, **plan.options) as run:
        begin_faults()
        for save, step in zip(plan.saves, run.steps(plan.saves[-1].step), strict=True):
            assert step + 1 == save.step
            state["weights"][:] = state_of(save)["weights"]
            run.log(save.metrics)


def attempt(folder, plan, uses_run, seed):
    """Carry out `plan` in a child. Returns the steps that it committed, and whether it was killed."""
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            tell = lambda name: os.write(writer, f"{name}\n".encode())  # noqa: E731
            begin_faults = lambda: make_disk_unreliable(plan, random.Random(seed), tell)  # noqa: E731
            (save_with_run if uses_run else save_with_checkpointer)(folder, plan, begin_faults)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    os.close(writer)
    with open(reader) as pipe:
        committed = [int(name.removeprefix("step-")) for name in pipe]
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL), "errors that pass must not end an attempt"
    return committed, status != 0


class Model:
    def __init__(self):
        self.saved = {}  # every step that was ever committed, and not rewound
        self.for_good = {}  # each such step, and the first checkpoint that was saved under a rule for it
        self.candidates = collections.defaultdict(list)  # for each rule, the sound steps that it has seen

    def last_sound(self):
        return max((step for step, save in self.saved.items() if save.is_sound), default=None)

    def note(self, plan, committed, present_before, uses_run):
        if plan.resume is not True:
            self.saved = {step: save for step, save in self.saved.items() if step <= plan.resume}
            self.for_good = {step: since for step, since in self.for_good.items() if since <= plan.resume}
            present_before = [step for step in present_before if step <= plan.resume]
        if not committed:
            return
        reached = [save for save in plan.saves if save.step <= max(committed)]
        self.saved |= {save.step: save for save in reached if save.step in committed}
        every = plan.options["keep_every"]
        if plan.options["keep"] is None:
            steps = {*committed, *present_before} & self.saved.keys()
            self.for_good = {step: max(step, committed[0]) for step in steps} | self.for_good
        # A Run must save each milestone and each better value by itself.
        due = reached if uses_run else [save for save in reached if save.step in committed]
        self.for_good |= {save.step: save.step for save in due if every and save.step % every == 0}
        if rule := plan.options["keep_best"]:
            self.candidates[rule] += [save for save in due if save.is_sound]

    def check(self, folder, plan, is_tidy):
        checkpointer = Checkpointer(folder / "checkpoints")
        steps = checkpointer.steps()
        assert {max(self.saved), self.last_sound(), *self.for_good} <= set(steps), f"lost some of {steps}"
        for step in steps:
            state = {"weights": None, "mask": None}
            checkpointer.restore(state, step)
            assert state["weights"].tobytes() == state_of(self.saved[step])["weights"].tobytes()
        for (name, mode), candidates in self.candidates.items():
            if candidates:
                best = Checkpointer(folder / "checkpoints", keep_best=(name, mode)).best_step()
                values = [self.saved[best].metrics[name], *(save.metrics[name] for save in candidates)]
                assert self.saved[best].is_sound
                assert values[0] == (min if mode == "min" else max)(values), f"{best} is not the best {name}"
        if is_tidy and (keep := plan.options["keep"]):
            others = [step for step in steps if step not in self.for_good and step % 3 and step % 5]
            assert len(others) <= keep + 1 + 2 * len(self.candidates), f"too many are kept: {steps}"


def live(folder, seed, counts):
    rng, model = random.Random(seed), Model()
    uses_run = rng.random() < 0.5
    for number in range(ATTEMPTS):
        plan, before = plan_attempt(rng, model, uses_run), Checkpointer(folder / "checkpoints").steps()
        try:
            for marker in folder.glob("checkpoints/rewound-to-*"):
                marker.unlink()
            committed, was_killed = attempt(folder, plan, uses_run, f"{seed}/{number}")
            assert was_killed or plan.saves[-1].step in committed
            model.note(plan, committed, before, uses_run)
            if model.saved:
                model.check(folder, plan, is_tidy=not was_killed and not plan.error_rate)
        except Exception:
            print(f"life {seed}, attempt {number}: {json.dumps(plan)}\n{traceback.format_exc()}")
            counts["failed"] += 1
            return
        counts.update(attempts=1, kills=was_killed, commits=len(committed))
        counts["diverged"] += sum(not model.saved[step].is_sound for step in committed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lives", type=int, default=250)
    parser.add_argument("--seed", type=int, default=0)
    options, found = parser.parse_args(), collections.Counter()
    logging.disable()
    with tempfile.TemporaryDirectory() as scratch:
        with Run(f"{scratch}/warm", progress=False) as warm:  # imports all that a run needs
            warm.log(loss=0)
            list(warm.steps(1))

        for life in range(options.lives):
            live(Path(scratch, str(life)), f"{options.seed}/{life}", found)
    print(
        f"{found['failed']} of {options.lives} lives failed, over {found['attempts']} attempts with "
        f"{found['kills']} kills and {found['commits']} commits, {found['diverged']} of them diverged"
    )
    sys.exit(bool(found["failed"]))
