"""Nothing that goes wrong in recording or showing a run may end it, or cost it a checkpoint."""

import contextlib
import logging
from collections.abc import Iterator

from stepkeeper._base import describe, log


class Guard:
    def __init__(self) -> None:
        self._warned: set[str] = set()

    @contextlib.contextmanager
    def __call__(self, task: str) -> Iterator[None]:
        """Swallow an error in the block, with a warning the first time that `task` fails."""
        try:
            yield
        except Exception as error:
            if task not in self._warned:
                self._warned.add(task)
                log(logging.WARNING, f"could not {task}; the run goes on", error=describe(error))
