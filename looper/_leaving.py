"""Telling `break` from an error. Both only close a generator, but its caller's frame shows which."""

import gc
import inspect
import itertools
import sys
from collections.abc import Callable, Generator, Iterator
from opcode import opname
from types import FrameType, TracebackType
from typing import Any, NamedTuple

# At these a `for` statement lets go of its iterator: for `break` or `return`, or as a `zip` or `islice` ends.
_ENDS_A_FOR = frozenset({"POP_TOP", "POP_ITER", "FOR_ITER", "END_FOR"})
# A generator stands at one of these while it is being closed.
_AT_A_YIELD = frozenset({"YIELD_VALUE", "RESUME", "SEND", "CLEANUP_THROW"})
# `except E as e` ends with POP_EXCEPT and lets go of the error two instructions later.
_AFTER_EXCEPT_BYTES = (0, 4)


class Leaving(NamedTuple):
    """How a loop was left. If neither flag is set, an expression or a variable let go of it."""

    place: tuple[int, int]  # the frame's id, and its instruction
    by_break: bool = False
    by_error: bool = False


def place_of(frame: FrameType | None) -> tuple[int, int]:
    """The `Leaving.place` that `frame` would give now."""
    frame, _ = _past_closing_generators(frame)
    return (id(frame), frame.f_lasti) if frame else (0, 0)


def _leaving_of(frame: FrameType | None) -> Leaving:
    """`frame` is the one that is letting go of a loop at this instant."""
    frame, has_reraised = _past_closing_generators(frame)
    if frame is None:
        return Leaving((0, 0))
    place, operation = (id(frame), frame.f_lasti), _operation(frame)
    if operation == "RERAISE" or (has_reraised and operation == "FOR_ITER"):
        return Leaving(place, by_error=True)
    if operation in _ENDS_A_FOR:
        return Leaving(place, by_break=True)
    # The traceback of a caught error keeps a function's variables, and so a loop among them, until here.
    was_kept_by_error = any(_operation(frame, back) == "POP_EXCEPT" for back in _AFTER_EXCEPT_BYTES)
    return Leaving(place, by_error=was_kept_by_error or _is_unwinding(frame))


def _past_closing_generators(frame: FrameType | None) -> tuple[FrameType | None, bool]:
    """A generator around our loop, such as tqdm's, is being closed for a reason that its own caller shows.

    Also returns whether one of them stood at the end of a `finally`, where it might be failing by itself.
    """
    has_reraised = False
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR:
        if (operation := _operation(frame)) not in _AT_A_YIELD and operation != "RERAISE":
            break
        has_reraised |= operation == "RERAISE"
        frame = frame.f_back
    return frame, has_reraised


def _operation(frame: FrameType, bytes_back: int = 0) -> str:
    return opname[frame.f_code.co_code[max(frame.f_lasti - bytes_back, 0)]]


def _is_unwinding(frame: FrameType) -> bool:
    """A call may be failing, or merely be done with the loop, as `list(islice(loop, 3))` is.

    Python hides the error from a finalizer, but its traceback points at the frame already.
    """
    referrers = gc.get_referrers(frame)
    return any(type(each) is TracebackType and each.tb_lasti == frame.f_lasti for each in referrers)


class Loop(Iterator[Any]):
    """A generator that calls `on_leave` when a `for` over it ends early, even if a variable holds it."""

    def __init__(self, generator: Generator[Any, None, None], on_leave: Callable[[Leaving], None]) -> None:
        self._generator, self._on_leave = generator, on_leave

    def __iter__(self) -> Iterator[Any]:
        iterator = _ForStatements(self._generator)
        iterator.loop = self
        return iterator

    def __next__(self) -> Any:
        return next(self._generator)

    def close(self) -> None:
        self._generator.close()


class _ForStatements(itertools.chain):  # type: ignore[type-arg]
    """The iterator that one `for` statement alone holds. As a `chain`, it adds no Python call to a step."""

    __slots__ = ("loop",)
    loop: Loop

    def __del__(self) -> None:
        if inspect.getgeneratorstate(self.loop._generator) == inspect.GEN_SUSPENDED:
            self.loop._on_leave(_leaving_of(sys._getframe().f_back))
