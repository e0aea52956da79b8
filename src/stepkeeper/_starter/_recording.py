"""In the program: telling the launcher which libraries it imports, and under which variables."""

import os
import sys
import threading
from collections.abc import Mapping
from types import FrameType
from typing import Any

from ._channel import Channel
from ._libraries import is_library
from ._streams import GlobalStreams

Changes = dict[str, str | None]  # to the environment; None is a variable that was removed


def changes_since(environment: Mapping[str, str]) -> Changes:
    now = dict(os.environ)
    return {name: now.get(name) for name in {*now, *environment} if now.get(name) != environment.get(name)}


class ImportRecorder:
    """A finder that finds nothing. It notes each import that is not part of a library's own.

    An import is told of only once it has ended well: one that trains a model must not be done ahead.
    """

    def __init__(self, launcher: Channel, environment: Mapping[str, str], main_package: str | None) -> None:
        """`environment` is the one that the launcher gave."""
        self._launcher, self._environment = launcher, environment
        self._own_packages = {"__main__", main_package}
        self._begun: dict[str, tuple[int, tuple[Any, ...]]] = {}  # by name, its thread and its message
        self._lock = threading.RLock()
        self._is_on = True
        self._streams = GlobalStreams()
        os.register_at_fork(after_in_child=self._stop)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if self._is_on and not self._is_inside_library(sys._getframe(1)):
            with self._lock:
                self._tell_of_ended()
                if name.partition(".")[0] not in sys.stdlib_module_names:
                    changes, seeded = changes_since(self._environment), self._streams.seeded()
                    message = "import", name, changes, list(map(str, sys.path)), seeded
                    self._begun[name] = threading.get_ident(), message

    def note_stepkeeper_run(self) -> None:
        """A run is being entered, so whatever this thread is still importing is the program's own."""
        if self._is_on:
            with self._lock:
                self._tell_of_ended()
                unended = [
                    name for name, (thread, _) in self._begun.items() if thread == threading.get_ident()
                ]
                self._own_packages.update(name.partition(".")[0] for name in unended)

    def _tell_of_ended(self) -> None:
        for name, (thread, message) in list(self._begun.items()):
            module = getattr(sys.modules.get(name), "__dict__", None)
            if module is None and thread != threading.get_ident():
                continue  # it may still be looked for
            is_of_library = module is not None and is_library(module, self._own_packages)
            if module and is_of_library and getattr(module.get("__spec__"), "_initializing", False):
                continue
            del self._begun[name]
            if module and isinstance(file := module.get("__file__"), str):
                has_launcher = self._launcher.send(message if is_of_library else ("watch", file))
                if not has_launcher:
                    self._is_on = False

    def _is_inside_library(self, frame: FrameType | None) -> bool:
        while frame and not (
            frame.f_code.co_name == "<module>" and is_library(frame.f_globals, self._own_packages)
        ):
            frame = frame.f_back
        return frame is not None

    def _stop(self) -> None:
        self._is_on = False
        self._launcher.close()
