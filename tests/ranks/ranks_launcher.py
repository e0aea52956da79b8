"""Real torchrun on loopback.

Importing torch takes most of a short launch, so by default the launcher is forked from a template that has
imported it, and forks its workers in turn. `plain=True` has it start its workers as new interpreters, as it
does for a user, and `launched=True` has each rank run under `stepkeeper launch`.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # for a script in tests/stress

from crash_support import ENVIRONMENT
from offline_support import LOOPBACK_ONLY
from warm_support import OPTIMIZERS, WarmProcess, extended

TRAINER = Path(__file__).with_name("ranks_trainer.py")
CALLER = Path(__file__).with_name("ranks_caller.py")
PATIENCE_SECS = 240

RANKS = extended(
    OPTIMIZERS,
    "torch.distributed.launcher.api",
    "torch.distributed.fsdp",
    "torch.distributed.checkpoint",
    "torch.distributed.optim",
    "torch.distributed.pipelining",
    "torchdata.stateful_dataloader",
    "hypothesis",
    "pytest",
    "stepkeeper._frameworks.torch",
    "stepkeeper._cli.commands",
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Launch:
    """One launcher, or with `nodes=2` two that play two machines. Options go to ranks_trainer.py."""

    def __init__(
        self,
        folder,
        ranks=2,
        nodes=1,
        restarts=0,
        plain=False,
        environment=None,
        script=None,
        launched=False,
        template=RANKS,
        **options,
    ):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.ranks = ranks
        self._log = self.folder / f"launch-{time.time_ns()}.log"
        self._events = self._log.with_suffix(".events")
        self._log.touch(), self._events.touch()
        shared = [f"--nnodes={nodes}", f"--nproc-per-node={ranks // nodes}", f"--max-restarts={restarts}"]
        shared += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--local-addr=127.0.0.1"]
        program = script or [
            TRAINER,
            json.dumps({"folder": str(folder), "events": str(self._events), **options}),
        ]
        if launched:
            program, plain = ["-m", "stepkeeper", "launch", *program], True
        if not plain:
            shared += ["--start-method=fork", "--run-path"]
        variables = LOOPBACK_ONLY | {"PYTHONPATH": ENVIRONMENT["PYTHONPATH"]}
        environment = os.environ | variables | (environment or {})
        self.launchers = []
        for node in range(nodes):
            arguments = ["-m", "torch.distributed.run", f"--node-rank={node}", *shared, *program]
            with self._log.open("a") as log:
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                self.launchers.append(WarmProcess(template, arguments, env=environment, **streams))

    @property
    def is_alive(self):
        return any(launcher.poll() is None for launcher in self.launchers)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        if self.is_alive:
            for pid in [
                *(each["pid"] for each in self.events("started")),
                *(each.pid for each in self.launchers),
            ]:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)  # a launcher's forked workers are in its group

    @property
    def output(self):
        return self._log.read_text()

    def events(self, kind):
        """What the ranks have reported, in order of rank."""
        lines = self._events.read_text().split("\n")[:-1]
        return sorted(
            (each for each in map(json.loads, lines) if each["kind"] == kind), key=lambda each: each["rank"]
        )

    def wait_for(self, kind, count=None, timeout=PATIENCE_SECS):
        deadline = time.monotonic() + timeout
        while True:
            alive = self.is_alive
            if len(found := self.events(kind)) >= (count or self.ranks):
                return found
            assert alive and time.monotonic() < deadline, f"no {kind!r} from every rank:\n{self.output}"  # noqa: PT018
            time.sleep(0.005)

    def wait_for_exit_of(self, pids, timeout=PATIENCE_SECS):
        """`wait` for the ranks alone: a launcher whose ranks succeed waits minutes for one that failed."""
        deadline = time.monotonic() + timeout
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                while True:
                    os.kill(pid, 0)
                    assert time.monotonic() < deadline, f"hang:\n{self.output}"
                    time.sleep(0.005)
        return self.events("ended")

    def wait(self, timeout=PATIENCE_SECS):
        """Wait for the launchers, and return each rank's ending."""
        for launcher in self.launchers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                launcher.wait(timeout)
            assert launcher.returncode is not None, f"hang:\n{self.output}"
        return self.events("ended")


def train(folder, **options):
    """Run to the end, and return each rank's ending."""
    with Launch(folder, **options) as launch:
        endings = launch.wait()
    assert [each["error"] for each in endings] == [None] * launch.ranks, launch.output
    return endings


def run_on_ranks(folder, ranks, function, *arguments):
    """Call a test module's `function(folder, *arguments)` on each rank. Returns results and output."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    call = Path(folder, f"call-{time.time_ns()}")
    call.write_text(json.dumps([function.__code__.co_filename, function.__name__, str(folder), *arguments]))
    with Launch(folder, ranks=ranks, script=[CALLER, call]) as launch:
        launch.wait()
    assert launch.launchers[0].returncode == 0, launch.output
    return [json.loads(Path(f"{call}.{rank}").read_text()) for rank in range(ranks)], launch.output
