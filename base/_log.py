"""The library's log: the standard logger "stepkeeper", or structlog if the user has set that up."""

import concurrent.futures.thread  # noqa: F401 (see `import_lock`)
import contextlib
import functools
import logging
import sys
from collections.abc import Iterator
from typing import Any

from ._text import describe, printable
from ._threads import lock_that_forks_wait_for

_standard = logging.getLogger("stepkeeper")

# A child forked while another thread is importing a module would wait for that import for ever.
# A module with a pair of fork hooks must be loaded beforehand, as concurrent.futures.thread is above:
# one that registers them while a fork waits here has its `after` hook called without its `before`.
import_lock = lock_that_forks_wait_for()


class _Log:
    """`log.warning(event, **fields)`, and the like. The field `lines` is shown below the event."""

    def _write(self, level: str, event: str, /, **fields: Any) -> None:
        # A broken handler or a closed stream must not get in the way of a stop.
        with contextlib.suppress(Exception):
            # Only a program that has imported it can have set it up. The import draws from `random`.
            structlog: Any = sys.modules.get("structlog")
            if hasattr(structlog, "is_configured") and structlog.is_configured():
                getattr(structlog.get_logger("stepkeeper"), level)(event, **fields)
            else:
                getattr(_standard, level)(**_render(event, fields))

    info = functools.partialmethod(_write, "info")
    warning = functools.partialmethod(_write, "warning")
    error = functools.partialmethod(_write, "error")


log = _Log()


def _render(event: str, entry: dict[str, Any]) -> dict[str, Any]:
    error, below = entry.pop("exc_info", None), entry.pop("lines", ())
    line = " ".join([f"stepkeeper: {event}", *(f"{key}={value!r}" for key, value in entry.items())])
    # A tuple, because logging drops an exception that is falsy.
    exc_info = None if error is None else (type(error), error, error.__traceback__)
    return {"msg": "\n  ".join(map(printable, [line, *below])), "exc_info": exc_info}


class Guard:
    """For work whose failure must cost nothing else. The warning ends with what happens `instead`."""

    def __init__(self, errors: type[Exception], instead: str) -> None:
        self._errors, self._instead = errors, instead
        self._warned: set[str] = set()

    @contextlib.contextmanager
    def __call__(self, task: str) -> Iterator[None]:
        """Swallow an error in the block, with a warning the first time that `task` fails."""
        try:
            yield
        except self._errors as error:
            if task not in self._warned:
                self._warned.add(task)
                log.warning(f"could not {task}; {self._instead}", error=describe(error))
