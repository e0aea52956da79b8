import contextlib
import functools
import itertools
import multiprocessing
import os
import runpy
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
import traceback
from pathlib import Path

import bucket_gcs
import bucket_servers
import crash_support
import psutil
import pytest
from bucket_support import Store
from hypothesis import settings
from launch_support import Launches, marked
from memory_support import folder_in_memory
from offline_support import LOOPBACK_ONLY
from warm_support import WarmProcess, template_for

from stepkeeper._loop import SnapshotInterval
from stepkeeper.checkpoint import _retry

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
pytest.register_assert_rewrite("exact_support")

# No test may find a developer's cloud, or look for a metadata service, whatever URL it passes.
for environment in (os.environ, crash_support.ENVIRONMENT):
    for name in [name for name in environment if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
        del environment[name]
    environment.update(bucket_servers.isolation() | bucket_servers.nowhere() | LOOPBACK_ONLY)

STARTUP = Path(__file__).with_name("startup")
for environment in (os.environ, crash_support.ENVIRONMENT):
    # The tests' tensors are tiny, and threads that spin while they wait for more take the other tests' cores.
    environment["OMP_NUM_THREADS"] = "1"
    # Optimizing their arithmetic would take far longer than it saves.
    environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), str(STARTUP)]))

runpy.run_path(str(STARTUP / "sitecustomize.py"))  # this interpreter has started without it

# Datasets that are defined inside a test cannot be pickled for a fork server.
multiprocessing.set_start_method("fork")

# A shell's background job and nohup start with these ignored, and stepkeeper leaves them so.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(autouse=True)
def small_heap():
    import exact_support

    exact_support.freeze_heap()


# The other tests start thousands of small runs, and are not about the disk that they would await.
ON_DISK = {"storage", "gpu"}


@pytest.fixture
def tmp_path(tmp_path, request):
    if request.path.parent.name in ON_DISK:
        yield tmp_path
        return
    with folder_in_memory() as folder:
        yield folder


@pytest.fixture
def start_program(tmp_path, request):
    """Start Python source as a real process in tmp_path, with text pipes. It is killed after the test.

    Its libraries are imported already, unless the test is marked `cold` or `gpu`, or no template fits.
    """
    started = []
    is_cold = any(request.node.get_closest_marker(name) for name in ("cold", "gpu"))

    def start(source, *args, **popen_options):
        script = tmp_path / f"program_{len(started)}.py"
        script.write_text(textwrap.dedent(source))
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": tmp_path}
        arguments, template = [script, *map(str, args)], template_for(source)
        if is_cold or template is None:
            started.append(subprocess.Popen([sys.executable, "-u", *arguments], **pipes | popen_options))
        else:
            started.append(WarmProcess(template, arguments, **pipes | popen_options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def run_program(start_program):
    """Run Python source to its end, and return a CompletedProcess."""

    def run(source, *args, timeout=240, **popen_options):
        process = start_program(source, *args, **popen_options)
        stdout, stderr = process.communicate(timeout=timeout)
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    return run


def works_for_us(frame, users=("stepkeeper.",)):
    """A Ctrl-C in other libraries, `logging` say, can leave their locks held for the tests that follow."""
    module = frame.f_globals.get("__name__", "")
    if module.partition(".")[0] in ("threading", "concurrent", "contextlib", "weakref", "_weakrefset"):
        return works_for_us(frame.f_back, (*users, "test_"))
    return module.startswith(users)


class CtrlC:
    """Sends a real SIGINT at one instant. Python runs handlers as a call begins, and after a C call."""

    def __init__(self, instant):
        self._left = instant
        self.beginning_of = None  # the function, if it came before that function's first line
        self.where = None

    def arm(self):
        sys.setprofile(self._count)

    def _count(self, frame, event, arg):
        # From Python 3.15 on, no handler runs between taking a lock and the block that releases it.
        if event == "c_return" and arg.__name__ == "__enter__" and sys.version_info >= (3, 15):
            return
        self._left -= event in ("call", "c_return") and works_for_us(frame)
        if self._left < 0 and self.where is None:
            sys.setprofile(None)
            self.beginning_of = frame.f_code.co_qualname if event == "call" else None
            self.where = f"Ctrl-C on {event} in\n" + "".join(traceback.format_stack(frame, limit=6))
            signal.raise_signal(signal.SIGINT)


@pytest.fixture
def at_every_instant(monkeypatch):
    """Run `program(arm)` again and again, with a Ctrl-C one instant later after `arm()` each time.

    Yields the `CtrlC` and what the program raised. `ctrl_c.dropped` says whether Python dropped it.
    """
    dropped = []
    monkeypatch.setattr(sys, "unraisablehook", lambda error: dropped.append(error.exc_type))

    def sweep(program):
        misses = 0  # threads make some runs shorter than others
        for instant in itertools.count():
            ctrl_c, raised = CtrlC(instant), None
            dropped.clear()
            try:
                try:
                    program(ctrl_c.arm)
                finally:
                    sys.setprofile(None)
            except BaseException as error:
                raised = error
            assert set(dropped) <= {KeyboardInterrupt}
            ctrl_c.dropped = bool(dropped)
            misses = 0 if ctrl_c.where else misses + 1
            if ctrl_c.where:
                yield ctrl_c, raised
            elif misses == 5:
                assert instant > 20, f"the program ended early: {raised!r}"
                return

    return sweep


@pytest.fixture
def impatient(monkeypatch):
    """A write that fails is given up at once."""
    monkeypatch.setattr(_retry, "TRAINING_PATIENCE_SECS", 0)
    monkeypatch.setattr(_retry, "WAITING_PATIENCE_SECS", 0)


@pytest.fixture
def small_disk(tmp_path):
    """`tmp_path`, as a file system of 1 MiB."""
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a tmpfs is not allowed here")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


class Disk:
    """Plays a fault on the writes of checkpoints' arrays, or on every `fsync`."""

    def __init__(self, monkeypatch):
        self.error = None  # an errno
        self.failures = 0
        self.thawed = threading.Event()
        self.thawed.set()
        pwrite, fsync = os.pwrite, os.fsync

        def write(*args):
            if code := self.error:
                self.failures += 1
                raise OSError(code, os.strerror(code))
            return pwrite(*args)

        monkeypatch.setattr(os, "pwrite", write)
        monkeypatch.setattr(os, "fsync", lambda descriptor: self.thawed.wait() and fsync(descriptor))


@pytest.fixture
def disk(monkeypatch):
    yield (disk := Disk(monkeypatch))
    disk.thawed.set()


@pytest.fixture(autouse=True)
def timeless(monkeypatch):
    """In this process no snapshot comes due by the clock, so what an error loses does not depend on it."""
    monkeypatch.setattr(SnapshotInterval, "secs", lambda self, attempt_secs: 1e6)


@pytest.fixture
def launches(tmp_path):
    if sys.platform != "linux":
        pytest.skip("the launcher needs Linux")
    yield (launches := Launches(tmp_path))
    for process in marked(launches.mark):
        with contextlib.suppress(psutil.Error):
            process.kill()


@pytest.fixture(scope="session")
def server_for(tmp_path_factory):
    """Gives the server of a scheme, which is started at its first use."""
    starters = {"s3": bucket_servers.seaweed, "az": bucket_servers.azurite, "gs": lambda _: bucket_gcs.gcs()}
    with contextlib.ExitStack() as stack:

        @functools.cache
        def server_for(scheme):
            pytest.importorskip("obstore")
            return stack.enter_context(starters[scheme](tmp_path_factory.mktemp(scheme)))

        yield server_for


@pytest.fixture(scope="session")
def one_authority(tmp_path_factory):
    """Each of obstore's clients reads every certificate authority, even for plain HTTP, and wants one."""
    first, end, _ = pytest.importorskip("certifi").contents().partition("-----END CERTIFICATE-----")
    (path := tmp_path_factory.mktemp("authorities") / "one.pem").write_text(f"{first}{end}\n")
    return {"SSL_CERT_FILE": str(path), "SSL_CERT_DIR": ""}


@pytest.fixture
def store_for(server_for, monkeypatch, request):
    with contextlib.ExitStack() as stack:

        def store_for(scheme):
            store = stack.enter_context(Store(server_for(scheme), monkeypatch))
            store.use(request.getfixturevalue("one_authority"))
            return store

        yield store_for


@pytest.fixture
def s3(store_for):
    return store_for("s3")


@pytest.fixture(params=["s3", "az", "gs"])
def store(request, store_for):
    return store_for(request.param)
