"""The library's log: structlog, onto the standard logger "stepkeeper" unless the user has set it up."""

import contextlib
import logging
from collections.abc import MutableMapping
from typing import Any

from stepkeeper.stats._text import printable

_standard = logging.getLogger("stepkeeper")


def log(level: int, event: str, /, **fields: Any) -> None:
    # A broken handler or a closed stream must not get in the way of a stop.
    with contextlib.suppress(Exception):
        import structlog  # slow to import, and most programs never log

        if structlog.is_configured():
            logger = structlog.get_logger("stepkeeper")
        else:
            logger = structlog.wrap_logger(_standard, [_render], structlog.stdlib.BoundLogger)
        logger.log(level, event, **fields)


def _render(logger: object, method: str, entry: MutableMapping[str, Any]) -> dict[str, Any]:
    event, error = entry.pop("event"), entry.pop("exc_info", None)
    line = " ".join([f"stepkeeper: {event}", *(f"{key}={value!r}" for key, value in entry.items())])
    # A tuple, because logging drops an exception that is falsy.
    exc_info = None if error is None else (type(error), error, error.__traceback__)
    return {"msg": printable(line), "exc_info": exc_info}
