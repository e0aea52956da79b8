"""In the template: importing what the program did, and judging whether a fork may go on from there."""

import contextlib
import importlib
import itertools
import os
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping

from ._recording import Changes, changes_since
from ._streams import GlobalStreams, states_of

# jemalloc, which pyarrow brings, keeps its thread across a fork and does without it in the child.
_HARMLESS_THREADS = frozenset({"jemalloc_bg_thd"})
_PF_EXITING = 4  # a thread that was joined stays listed for a moment, with this flag


class Preloader:
    def __init__(self) -> None:
        self.environment = dict(os.environ)  # as the launcher gave it
        self._set_by_libraries: Changes = {}
        self._files: dict[str, tuple[int, int] | None] = {}

    def load(self, name: str, changes: Changes, path: list[str], seeded: set[str]) -> str | None:
        """Import under the program's variables and path. Return why this process is now unfit to fork."""
        if name in sys.modules:
            return None
        streams = GlobalStreams()
        states, descriptors, known = states_of(seeded), _open_descriptors(), set(sys.modules)
        try:
            with self._as_in_program(changes, path), _silenced():
                importlib.import_module(name)
        except BaseException as error:
            return f"it raised {type(error).__name__}"
        for module in [module for name, module in sys.modules.items() if name not in known]:
            if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str):
                self.watch(file)
        if _has_threads():
            return "it starts a thread"
        if _open_descriptors() != descriptors:
            return "it opens a file, a socket or a device"
        if streams.seeded() or states.items() - states_of(seeded).items():
            return "it uses a random stream that is seeded"
        return None

    def watch(self, file: str) -> None:
        self._files.setdefault(file, _version_of(file))

    def edited_file(self) -> str | None:
        return next((file for file, version in self._files.items() if _version_of(file) != version), None)

    @contextlib.contextmanager
    def _as_in_program(self, changes: Changes, path: list[str]) -> Iterator[None]:
        """Afterwards, only what the library has added stays: the program will make its own changes again."""
        own_path, sys.path[:] = sys.path.copy(), path
        self._set_environment(changes)
        before = dict(os.environ)
        yield
        self._set_by_libraries |= changes_since(before)
        self._set_environment(self._set_by_libraries)
        in_front = list(itertools.takewhile(lambda entry: entry not in path, sys.path))
        behind = [entry for entry in sys.path[len(in_front) :] if entry not in path]
        sys.path[:] = [*in_front, *own_path, *behind]

    def _set_environment(self, changes: Changes) -> None:
        wanted: Mapping[str, str | None] = self.environment | changes
        for name in {*wanted, *os.environ}:
            if (value := wanted.get(name)) is None:
                os.environ.pop(name, None)
            elif value != os.environ.get(name):
                os.environ[name] = value


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """The program has shown the user already what this import prints, and has its input to itself."""
    saved = {number: os.dup(number) for number in (0, 1, 2)}
    with open(os.devnull, "r+b", buffering=0) as nothing:
        for number in saved:
            os.dup2(nothing.fileno(), number)
    try:
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for number, descriptor in saved.items():
            os.dup2(descriptor, number)
            os.close(descriptor)


def fork() -> int:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of the harmless threads
        return os.fork()


def _has_threads() -> bool:
    if threading.active_count() > 1:
        return True
    if not _other_threads():
        return False
    # A library that is ready for forks, such as OpenBLAS, ends its threads before one.
    if (child := fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    return any(name not in _HARMLESS_THREADS for name in _other_threads())


def _other_threads() -> list[str]:
    names = []
    for thread in set(os.listdir("/proc/self/task")) - {os.path.basename(os.readlink("/proc/thread-self"))}:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/stat", "rb") as stat:
            head, _, fields = stat.read().rpartition(b")")
            if not int(fields.split()[6]) & _PF_EXITING:
                names.append(head.partition(b"(")[2].decode(errors="replace"))
    return names


def _open_descriptors() -> int:
    return len(os.listdir("/proc/self/fd"))


def _version_of(file: str) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = os.stat(file)
        return status.st_mtime_ns, status.st_size
    return None
