"""Hearing of an error that leaves a trainer which has no hook for it."""

import os
import sys
from collections.abc import Callable
from types import CodeType

from stepkeeper._loop import frames_from

_UNWIND = sys.monitoring.events.PY_UNWIND
# Those that Python sets aside for no kind of tool come first.
_TOOL_IDS = (4, 3, 5, 2, 1, 0)


class UnwindWatch:
    """Calls `on_error` once an error leaves any function that was running when the watch was made.

    Python tells of that through `sys.monitoring`, which costs nothing until something is raised.
    """

    def __init__(self, on_error: Callable[[BaseException], object]) -> None:
        self._on_error, self._pid = on_error, os.getpid()
        self._frames = set(frames_from(sys._getframe(1)))
        self._tool = next((each for each in _TOOL_IDS if sys.monitoring.get_tool(each) is None), None)
        if self._tool is not None:
            sys.monitoring.use_tool_id(self._tool, "stepkeeper")
            sys.monitoring.register_callback(self._tool, _UNWIND, self._note_unwinding)
            sys.monitoring.set_events(self._tool, _UNWIND)

    def close(self) -> None:
        tool, self._tool, self._frames = self._tool, None, set()
        if tool is not None:
            sys.monitoring.free_tool_id(tool)

    def _note_unwinding(self, code: CodeType, offset: int, error: BaseException) -> None:
        if sys._getframe(1) in self._frames and os.getpid() == self._pid:
            self.close()
            self._on_error(error)
