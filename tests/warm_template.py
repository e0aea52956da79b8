"""A template: a process that has libraries imported, and forks a program or another template on request.

warm_support.py is its client. The first template is this script, with its listening socket as standard input.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import json
import os
import runpy
import select
import shutil
import signal
import socket
import sys
import tempfile
import types
import warnings
from importlib.machinery import SourceFileLoader

MOST_BYTES = 1 << 20  # of a request

_preloaded = {}


class Template:
    def __init__(self, owner, folder):
        self._owner, self._folder = owner, folder
        self._first_environment = dict(os.environ)
        self._standard_path = [each for each in sys.path[1:] if each not in _python_path()]

    def serve(self, listener, steps):
        """Returns only in a forked program, with that program's arguments."""
        _prepare(steps)
        request, descriptors = self._await_fork(listener)
        if "steps" in request:
            return self.serve(socket.socket(fileno=descriptors[0]), request["steps"])
        self._become_program(request, descriptors)
        return request["arguments"]

    def _await_fork(self, listener):
        """Tell each client its process's id, and later its status. Returns in the forked process."""
        clients, programs = {}, set()
        woken, waker = socket.socketpair()
        waker.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(waker.fileno())
        while _is_alive(self._owner):
            ready, _, _ = select.select([listener, woken], [], [], 1)
            if woken in ready:
                woken.recv(4096)
                _report_endings(clients)
                programs &= clients.keys()
            if listener not in ready:
                continue
            client, _ = listener.accept()
            request, descriptors = _receive(client)
            if request is None:
                continue
            with warnings.catch_warnings(action="ignore"):  # of a thread of pyarrow's, which is harmless
                pid = os.fork()
            if pid == 0:
                os.setsid()
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                _tell(client, os.getpid())
                for each in (listener, woken, waker, client, *clients.values()):
                    each.close()
                return request, descriptors
            clients[pid] = client
            if "arguments" in request:
                programs.add(pid)
            for descriptor in descriptors:
                os.close(descriptor)
        for pid in programs:
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
        shutil.rmtree(self._folder, ignore_errors=True)
        os._exit(0)

    def _become_program(self, request, descriptors):
        for number, descriptor in enumerate(descriptors):
            os.dup2(descriptor, number)
            os.close(descriptor)
        os.chdir(request["cwd"])
        set_by_steps = os.environ.items() - self._first_environment.items()
        os.environ.clear()
        os.environ.update(dict(set_by_steps) | request["environment"])
        sys.path[:] = [*_python_path(), *self._standard_path]
        importlib.invalidate_caches()
        tempfile.tempdir = None
        # As in a new process, or a program that forgot its seed would pass. `random` sees to that itself.
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed(numpy_random.SeedSequence().generate_state(1))
        if torch := sys.modules.get("torch"):
            torch.default_generator.seed()
        _skip_the_libraries_destructors()
        gc.enable()


def _prepare(steps):
    for step in steps:
        name, is_variable, value = step.partition("=")
        if is_variable:
            os.environ[name] = value
            continue
        with contextlib.suppress(ImportError):  # a program that needs it gets the error itself
            importlib.import_module(name)
    gc.freeze()  # a collection would copy every page, and entering a Run would search them
    _preloaded.update(sys.modules)


def _receive(client):
    data, descriptors, _, _ = socket.recv_fds(client, MOST_BYTES, 3)
    while more := client.recv(MOST_BYTES):
        data += more
    return json.loads(data or "null"), descriptors


def _tell(client, number):
    with contextlib.suppress(OSError):
        client.sendall(number.to_bytes(4, signed=True))


def _report_endings(clients):
    for pid in list(clients):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            with clients.pop(pid) as client:
                _tell(client, os.waitstatus_to_exitcode(status))


def _is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def _python_path():
    return [os.path.abspath(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]


def _spare_the_libraries():
    """Python's exit takes apart the modules in `sys.modules`, which in a fork means copying their pages."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_preloaded))  # so that they are never freed
    for name in _preloaded:
        if name.partition(".")[0] not in sys.stdlib_module_names and name != "__main__":
            sys.modules.pop(name, None)


def _skip_the_libraries_destructors():
    """torch's take 0.3 s. They come after all of Python's exit, and after the program's own handlers in C."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)


def run_as_main(arguments):
    """`arguments` is what follows `python`: a script, or `-m` and a module, and then the program's own."""
    sys.orig_argv[:] = [sys.executable, "-u", *arguments]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if arguments[0] == "-m":
        sys.argv[:] = arguments[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        return
    sys.argv[:], path = arguments, os.path.abspath(arguments[0])
    sys.path.insert(0, os.path.dirname(path))
    main.__file__, main.__loader__ = path, SourceFileLoader("__main__", path)
    with open(path, "rb") as script:
        code = compile(script.read(), path, "exec")
    exec(code, vars(main))


if __name__ == "__main__":
    gc.disable()  # collections are a fifth of an import's time
    atexit.register(_spare_the_libraries)  # the first to be registered runs last
    first_listener = socket.socket(fileno=os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    run_as_main(Template(int(sys.argv[1]), sys.argv[2]).serve(first_listener, sys.argv[3:]))
