"""The library's log: structlog, onto the standard logger "stepkeeper" unless the user has set it up."""

import concurrent.futures.thread  # noqa: F401 (see `import_lock`)
import contextlib
import logging
import os
import threading
from collections.abc import MutableMapping
from typing import Any

from stepkeeper._base._text import printable

_standard = logging.getLogger("stepkeeper")

# A child forked while another thread is importing a module would wait for that import for ever.
# A module with a pair of fork hooks must be loaded beforehand, as concurrent.futures.thread is above:
# one that registers them while a fork waits here has its `after` hook called without its `before`.
import_lock = threading.RLock()
os.register_at_fork(
    before=import_lock.acquire, after_in_parent=import_lock.release, after_in_child=import_lock.release
)


def log(level: int, event: str, /, **fields: Any) -> None:
    # A broken handler or a closed stream must not get in the way of a stop.
    with contextlib.suppress(Exception):
        with import_lock:
            import structlog  # imported late: it is slow, and most programs never log

        if structlog.is_configured():
            logger = structlog.get_logger("stepkeeper")
        else:
            logger = structlog.wrap_logger(_standard, [_render], structlog.stdlib.BoundLogger)
        # By name, because not every structlog wrapper class has `log`.
        getattr(logger, logging.getLevelName(level).lower())(event, **fields)


def _render(logger: object, method: str, entry: MutableMapping[str, Any]) -> dict[str, Any]:
    event, error = entry.pop("event"), entry.pop("exc_info", None)
    line = " ".join([f"stepkeeper: {event}", *(f"{key}={value!r}" for key, value in entry.items())])
    # A tuple, because logging drops an exception that is falsy.
    exc_info = None if error is None else (type(error), error, error.__traceback__)
    return {"msg": printable(line), "exc_info": exc_info}
