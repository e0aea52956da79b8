"""Hearing of an error in a loop that is not ours, and that has no hook for it.

Python tells of that through `sys.monitoring`, which costs nothing until something is raised.
"""

import os
import sys
from collections.abc import Callable
from types import CodeType, FrameType

from stepkeeper._base import is_user_module
from stepkeeper._loop import frames_from, guards_around, is_harmless

# Those that Python sets aside for no kind of tool come first.
_TOOL_IDS = (4, 3, 5, 2, 1, 0)


class _Watch:
    _tool: int | None = None

    def close(self) -> None:
        tool, self._tool = self._tool, None
        if tool is not None:
            sys.monitoring.free_tool_id(tool)

    def _listen(self, event: int, callback: Callable[[CodeType, int, BaseException], None]) -> None:
        self._tool = next((each for each in _TOOL_IDS if sys.monitoring.get_tool(each) is None), None)
        if self._tool is not None:
            sys.monitoring.use_tool_id(self._tool, "stepkeeper")
            sys.monitoring.register_callback(self._tool, event, callback)
            sys.monitoring.set_events(self._tool, event)


class UnwindWatch(_Watch):
    """Calls `on_error` once an error leaves any function that was running when the watch was made."""

    def __init__(self, on_error: Callable[[BaseException], object]) -> None:
        self._on_error, self._pid = on_error, os.getpid()
        self._frames = set(frames_from(sys._getframe(1)))
        self._listen(sys.monitoring.events.PY_UNWIND, self._note_unwinding)

    def close(self) -> None:
        self._frames = set()
        super().close()

    def _note_unwinding(self, code: CodeType, offset: int, error: BaseException) -> None:
        if sys._getframe(1) in self._frames and os.getpid() == self._pid:
            self.close()
            self._on_error(error)


class CatchWatch(_Watch):
    """Calls `on_catch` whenever an error reaches a `try` of the user's that is open around `caller`."""

    def __init__(self, caller: FrameType, on_catch: Callable[[BaseException], object]) -> None:
        self._on_catch = on_catch
        frames = (each for each in frames_from(caller) if is_user_module(each.f_globals.get("__name__")))
        found = ((each.f_code, guards_around(each.f_code, each.f_lineno)) for each in frames)
        self._guards = {code: guards for code, guards in found if guards}
        if self._guards:
            self._listen(sys.monitoring.events.EXCEPTION_HANDLED, self._note_handling)

    def _note_handling(self, code: CodeType, offset: int, error: BaseException) -> None:
        if code not in self._guards or is_harmless(error) or not error.__traceback__:
            return
        handler = next((line for _, end, line in code.co_lines() if end > offset and line), 0)
        if any(error.__traceback__.tb_lineno in body and handler not in body for body in self._guards[code]):
            self._on_catch(error)
