"""Python 3.14 can raise a Ctrl-C just after `with lock:` has taken the lock, and then never releases it."""

import _thread
import dis
import sys
from types import FrameType

_DEALT_WITH = "_stepkeeper_locks_released"
# From loading a global to calling its `__enter__`.
_ENTERING_INSTRUCTIONS = 7


def release_locks_left_by(interrupt: KeyboardInterrupt) -> None:
    """Those that modules keep. Only a reentrant one can tell this from a Ctrl-C in the wait for it."""
    if sys.version_info >= (3, 15) or _DEALT_WITH in vars(interrupt):
        return
    vars(interrupt)[_DEALT_WITH] = True
    trace = interrupt.__traceback__
    while trace:
        entered = _entered_at(trace.tb_frame, trace.tb_lasti)
        if isinstance(entered, _thread.RLock) and entered._is_owned():  # type: ignore[attr-defined]
            entered.release()
        trace = trace.tb_next


def _entered_at(frame: FrameType, offset: int) -> object:
    """The global whose `__enter__` the instruction at `offset` calls, if it does."""
    instructions = [each for each in dis.get_instructions(frame.f_code) if each.offset <= offset]
    match instructions[-_ENTERING_INSTRUCTIONS:]:
        case [first, *_, enter, _] if (first.opname, enter.argrepr) == ("LOAD_GLOBAL", "__enter__"):
            return frame.f_globals.get(first.argval)
    return None
