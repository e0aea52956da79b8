"""Deaths under `stepkeeper launch` at random instants: the same bits and metrics, and nothing left behind.

On two ranks each has its own launcher, as under torchrun, whose part is played here: when one rank has
ended, the other is signalled, and both are started again.
"""

import argparse
import contextlib
import os
import random
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

import crash_victim
from cli_support import rows_of
from crash_victim import PHASES
from launch_support import LAUNCH, MARK, marked
from offline_support import LOOPBACK_ONLY

HANG_SECS = 120
GRACE_SECS = 8  # from SIGTERM to SIGKILL, where torchrun allows 30
JOBS_ON_RANKS = 2  # side by side, since a rank that is left alone spends seconds in waiting
DEATHS = [signal.SIGKILL, signal.SIGKILL, signal.SIGSEGV, signal.SIGABRT]


class Job:
    def __init__(self, folder, ranks, steps):
        self.folder, self.ranks, self.mark = folder, ranks, uuid.uuid4().hex
        self._arguments = [crash_victim.__file__, folder, str(steps)]
        (folder / "tmp").mkdir(parents=True)
        self.launchers = []

    def start(self):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        shared = os.environ | {MARK: self.mark, "TMPDIR": str(self.folder / "tmp"), "OMP_NUM_THREADS": "1"}
        if self.ranks > 1:
            shared |= {"WORLD_SIZE": str(self.ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
            shared |= {"TORCHELASTIC_RUN_ID": "stress"} | LOOPBACK_ONLY
        self.launchers = []
        for rank in range(self.ranks):
            (self.folder / f"phase-{rank}").write_bytes(bytes(24))
            with (self.folder / "log").open("a") as log:
                command = [*LAUNCH, "--max-restarts=1000", *self._arguments]
                environment = shared | {"RANK": str(rank)}
                self.launchers.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))

    def look(self, rank):
        """The program's pid, what it is doing, and the step that it resumed from."""
        pid, phase, step = struct.unpack("3q", (self.folder / f"phase-{rank}").read_bytes())
        return pid, PHASES[phase], step

    @property
    def is_running(self):
        return all(each.poll() is None for each in self.launchers)

    def until(self, condition):
        deadline = time.monotonic() + HANG_SECS
        while not condition():
            assert time.monotonic() < deadline, self.account("hang")
            time.sleep(0.0005 if self.look(0)[0] and self.is_running else 0.005)

    def end(self, is_over):
        self.until(lambda: not self.is_running)
        for launcher in () if is_over else self.launchers:
            launcher.terminate()
        deadline = time.monotonic() + (HANG_SECS if is_over else GRACE_SECS)
        for launcher in self.launchers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                launcher.wait(deadline - time.monotonic())
            launcher.kill()
            launcher.wait()
        self.until(lambda: not marked(self.mark))

    def outcome(self):
        self.end(is_over=True)
        assert [each.returncode for each in self.launchers] == [0] * self.ranks, self.account("failure")
        assert not (self.folder / "torn").exists(), self.account("a torn state")
        left = [path.name for path in (self.folder / "run/checkpoints").iterdir() if path.name != ".lock"]
        left += os.listdir(self.folder / "tmp")
        assert all(name.startswith("step-") for name in left), self.account(f"left behind: {left}")
        bits = [(self.folder / f"bits-{rank}").read_text() for rank in range(self.ranks)]
        return bits, rows_of(self.folder / "run")

    def account(self, what):
        return f"{what}\n{(self.folder / 'log').read_text()[-6000:]}"


def kill(pid, signum=signal.SIGKILL):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signum)


def strike(job, rng, last_pid, found):
    """One death, or two if the second is the launcher's in its rescue. Returns the program's pid."""
    rank = rng.randrange(job.ranks)
    aim = rng.choice(["a step", "a step", "a copy", "a restore", "start-up"][: 5 if job.ranks == 1 else 4])

    def is_there():
        pid, phase, _ = job.look(rank)
        return pid not in (0, last_pid) and phase in (aim, "a step", "the exit")

    job.until(lambda: is_there() or not job.is_running)
    if job.look(rank)[1] == "a step":
        time.sleep(rng.random() * (0.15 if job.ranks == 1 else 1.5))  # ranks must first agree on a snapshot
        job.until(lambda: aim != "a copy" or job.look(rank)[1] != "a step" or not job.is_running)
    pid, phase, resumed_at = job.look(rank)
    if phase == "the exit" or not job.is_running:
        return None
    found["resumes from a rescued step"] += bool(resumed_at % 97) and phase in ("a step", "a copy")
    victim = rng.choices(["program", "launcher", "rescue", "helper"], [16, 1, 2, 1])[0]
    if victim == "launcher":
        kill(job.launchers[rank].pid)
        found["deaths of the launcher"] += 1
    elif victim == "helper":
        with contextlib.suppress(psutil.Error):
            kill(rng.choice(psutil.Process(job.launchers[rank].pid).children()).pid)
            kill(psutil.Process(pid).ppid())
        found["deaths of its template and warden"] += 1
    else:
        kill(pid, rng.choice(DEATHS))
        found[f"deaths in {phase}"] += 1
    if victim == "rescue":
        time.sleep(rng.random() * 0.03)
        kill(job.launchers[rank].pid)
        found["deaths of the launcher, in or near a rescue"] += 1
    if victim in ("launcher", "rescue") or job.ranks > 1:
        job.end(is_over=False)
        job.start()
    return pid


def deaths_in(found):
    return sum(count for name, count in found.items() if name.startswith("deaths"))


def stress(deaths, ranks, seed, steps=1500):
    rng, found = random.Random(seed), Counter()
    with tempfile.TemporaryDirectory() as scratch:
        (unbroken := Job(Path(scratch, "unbroken"), ranks, steps)).start()
        expected = unbroken.outcome()
        while deaths_in(found) < deaths:
            found["trainings"] += 1
            job = Job(Path(scratch, str(found["trainings"])), ranks, steps)
            job.start()
            pid = 0
            while deaths_in(found) < deaths and pid is not None:
                pid = strike(job, rng, pid, found)
            assert job.outcome() == expected, job.account("other bits or metrics")
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deaths", type=int, default=1000)
    parser.add_argument("--deaths-on-ranks", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for ranks, deaths in ((1, options.deaths), (2, options.deaths_on_ranks)):
        jobs = 1 if ranks == 1 else JOBS_ON_RANKS
        with ThreadPoolExecutor(jobs) as pool:
            seeds = [f"{options.seed}/{job}" for job in range(jobs)]
            found = sum(pool.map(partial(stress, -(-deaths // jobs), ranks), seeds), Counter())
        print(f"{ranks} ranks, the same bits and nothing left: {dict(sorted(found.items()))}", flush=True)
        assert found["resumes from a rescued step"] or not deaths, "no rescue was put to the test"
