"""Real torchrun on loopback.

Importing torch takes most of a short launch, so by default the launcher is forked from a server that has
imported it, and forks its workers in turn. `plain=True` runs the command as a user types it, and
`launched=True` has each rank run under `stepkeeper launch`.
"""

import contextlib
import gc
import json
import multiprocessing.forkserver
import os
import signal
import socket
import sys
import time
from pathlib import Path
from unittest import mock

TRAINER = Path(__file__).with_name("ranks_trainer.py")
CALLER = Path(__file__).with_name("ranks_caller.py")

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "torch.distributed.run",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.checkpoint",
        "torch.distributed.optim",
        "torchdata.stateful_dataloader",
        "torch.distributed.pipelining",
        "accelerate",
        "datasets",  # which accelerate looks into
        "sklearn.datasets",
        "hypothesis",
        "pytest",
        "stepkeeper",
        # What a run imports late.
        "filelock",
        "numpy.ma",
        "psutil",
        "tensorboard.compat.proto.event_pb2",
        "tensorboard.summary.writer.record_writer",
    ]
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _torchrun(arguments, log, environment, plain):
    os.setsid()
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1), os.dup2(descriptor, 2)
    os.environ.update({"GLOO_SOCKET_IFNAME": "lo", **environment})
    if plain:
        os.execv(sys.executable, [sys.executable, "-m", "torch.distributed.run", *arguments])
    from torch.distributed.run import main

    gc.freeze()  # entering a Run looks through the heap, and a collection would copy every page of it
    main(["--start-method=fork", "--run-path", *arguments])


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
        # As torchrun sets it, but before the server imports torch.
        with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):
            multiprocessing.forkserver.ensure_running()
        self.launchers = []
        for node in range(nodes):
            arguments = [*shared, f"--node-rank={node}", *map(str, program)]
            launcher = _context.Process(
                target=_torchrun, args=(arguments, self._log, environment or {}, plain)
            )
            launcher.start()
            self.launchers.append(launcher)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        if any(launcher.is_alive() for launcher in self.launchers):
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

    def wait_for(self, kind, count=None, timeout=90):
        deadline = time.monotonic() + timeout
        while True:
            alive = any(launcher.is_alive() for launcher in self.launchers)
            if len(found := self.events(kind)) >= (count or self.ranks):
                return found
            assert alive and time.monotonic() < deadline, f"no {kind!r} from every rank:\n{self.output}"  # noqa: PT018
            time.sleep(0.005)

    def wait_for_exit_of(self, pids, timeout=90):
        """`wait` for the ranks alone: a launcher whose ranks succeed waits minutes for one that failed."""
        deadline = time.monotonic() + timeout
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                while True:
                    os.kill(pid, 0)
                    assert time.monotonic() < deadline, f"hang:\n{self.output}"
                    time.sleep(0.005)
        return self.events("ended")

    def wait(self, timeout=90):
        """Wait for the launchers, and return each rank's ending."""
        for launcher in self.launchers:
            launcher.join(timeout)
            assert not launcher.is_alive(), f"hang:\n{self.output}"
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
    assert launch.launchers[0].exitcode == 0, launch.output
    return [json.loads(Path(f"{call}.{rank}").read_text()) for rank in range(ranks)], launch.output
