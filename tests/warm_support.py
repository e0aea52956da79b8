"""Real processes that start with their libraries imported, since imports take most of a short program's time.

Each is forked from a template (warm_template.py), and has its own session, signals, exit handlers and status.
A template is a tuple of stages, and is forked from the one that lacks its last stage, so each import is done
once for all workers. A stage is a tuple of modules to import and of `NAME=value` to set.

A variable that a library reads as it is imported belongs in a stage: a program's own comes too late.
"""

import hashlib
import inspect
import json
import os
import re
import select
import socket
import subprocess
import sys
import tempfile
import uuid
from fcntl import LOCK_EX, flock  # bound now, since some tests replace it
from pathlib import Path

from crash_support import ENVIRONMENT
from offline_support import offline_variables

# The first process to get here owns the templates, which end after it. pytest's workers inherit its claim.
_OWNER, _FOLDER = os.environ.setdefault(
    "TEMPLATES_OF_TESTS", f"{os.getpid()}:{tempfile.gettempdir()}/templates-{uuid.uuid4().hex[:12]}"
).split(":", 1)
_left_running = []


def extended(template, *steps):
    return (*template, steps)


# What stepkeeper imports, at once or in its first run. Each program imports stepkeeper itself anew.
BASIC = extended(
    (),
    "OMP_NUM_THREADS=1",
    "anyio",
    "click",
    "filelock",
    "google.protobuf.json_format",
    "google_crc32c",
    "msgspec",
    "numpy.ma",
    "numpy.random",
    "psutil",
    "safetensors",
    "tensorboard.compat.proto.event_pb2",
    "tqdm",
    "xxhash",
)
TORCH = extended(BASIC, "torch")
OPTIMIZERS = extended(TORCH, "torch._dynamo")  # the first optimizer imports it
DIGITS = extended(OPTIMIZERS, "sklearn.datasets", "sklearn.model_selection")

# Or each start of a program would compile anew.
JAX_CACHE = [f"JAX_COMPILATION_CACHE_DIR={_FOLDER}/jax", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0"]
OFFLINE = [f"{name}={value}" for name, value in offline_variables(f"{_FOLDER}/home").items()]
TRAINERS = extended(DIGITS, *OFFLINE, "lightning", "transformers.trainer")
TENSORFLOW = extended(BASIC, *OFFLINE, "KERAS_BACKEND=tensorflow", "tensorflow")  # which imports Keras
# Keras's `fit` imports TensorFlow on any back end.
KERAS = {
    "torch": extended(TRAINERS, "KERAS_BACKEND=torch", "keras", "tensorflow"),
    "jax": extended(BASIC, *OFFLINE, *JAX_CACHE, "KERAS_BACKEND=jax", "keras", "tensorflow"),
    "tensorflow": TENSORFLOW,
}


def template_for(source):
    """The one for a program's source, or None if the program could tell it from a cold start."""
    if "sys.modules" in source or "RLIMIT_AS" in source:
        return None
    imported = set(re.findall(r"\w+", " ".join(re.findall(r"(?m)^\s*(?:from \w+|import .*)", source))))
    if {"keras", "torch"} <= imported:
        return KERAS["torch"]
    if "torch" in imported:
        return OPTIMIZERS if "optim" in source else TORCH
    return TENSORFLOW if "tensorflow" in imported else BASIC


class WarmProcess(subprocess.Popen):
    """`python -u` with these arguments. It is not a child of this process, so `os.waitpid` cannot see it."""

    def __init__(self, template, arguments, **popen_options):
        self._template = template
        super().__init__(list(map(str, arguments)), **popen_options)

    def _execute_child(self, *options):
        given = inspect.signature(super()._execute_child).bind(*options).arguments
        request = {
            "arguments": self.args,
            "cwd": os.path.abspath(given["cwd"] or "."),
            "environment": dict(os.environ if given["env"] is None else given["env"]),
        }
        ends = [given[name] for name in ("p2cread", "c2pwrite", "errwrite")]
        streams = [number if end == -1 else end for number, end in enumerate(ends)]
        self._connection, self.pid = _fork(self._template, request, streams)
        pipes = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        self._close_pipe_fds(*(given[name] for name in pipes))

    def poll(self):
        return self._status_within(0)

    def wait(self, timeout=None):
        if self._status_within(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def _status_within(self, secs):
        if self.returncode is None and _is_readable(self._connection, secs):
            with self._connection:
                self.returncode = _hear(self._connection)
        return self.returncode


def run_warm(template, arguments, **popen_options):
    """As `subprocess.run`, with the output captured as text."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with WarmProcess(template, arguments, **pipes | popen_options) as process:
        try:
            stdout, stderr = process.communicate()
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def _fork(template, request, descriptors):
    """Returns the connection on which the status will come, and the id of the new process."""
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(_address_of(template))
    data = json.dumps(request).encode()
    connection.sendall(data[socket.send_fds(connection, [data], descriptors) :])
    connection.shutdown(socket.SHUT_WR)
    return connection, _hear(connection)


def _hear(connection):
    if not (data := connection.recv(4, socket.MSG_WAITALL)):
        raise RuntimeError(f"the template has died:\n{Path(_FOLDER, 'log').read_text()}")
    return int.from_bytes(data, signed=True)


def _is_readable(connection, secs):
    poller = select.poll()  # `select` cannot take a descriptor above 1023
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(None if secs is None else max(secs, 0) * 1000))


def _address_of(template):
    """The template is started if nobody has done so yet. Requests wait in its socket while it imports."""
    os.makedirs(_FOLDER, 0o700, exist_ok=True)
    address = f"{_FOLDER}/{hashlib.sha256(repr(template).encode()).hexdigest()[:12]}"
    with open(f"{address}.lock", "w") as lock:
        flock(lock, LOCK_EX)
        if not os.path.exists(address):
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(address)
                listener.listen()
                _start(template, listener)
    return address


def _start(template, listener):
    *earlier, steps = template
    if earlier:
        connection, _ = _fork(tuple(earlier), {"steps": steps}, [listener.fileno()])
        connection.close()
        return
    command = [sys.executable, "-u", Path(__file__).with_name("warm_template.py"), _OWNER, _FOLDER, *steps]
    with open(f"{_FOLDER}/log", "a") as log:
        streams = {"stdin": listener, "stdout": log, "stderr": log}
        first = subprocess.Popen(command, **streams, cwd=_FOLDER, env=ENVIRONMENT, start_new_session=True)
    _left_running.append(first)  # or Popen would warn that nobody has waited for it
