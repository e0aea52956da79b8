"""Telling `break` from an error. Both only close a generator, but its caller's frame shows which."""

import gc
import inspect
import itertools
import sys
from collections.abc import Callable, Generator, Iterator
from opcode import opname
from types import FrameType, TracebackType
from typing import Any, NamedTuple

# At these `break` and `return` let go of a `for` statement's iterator.
_BREAKS = frozenset({"POP_TOP", "POP_ITER", "END_FOR"})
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
    frame = _past_closing_generators(frame)
    return (id(frame), frame.f_lasti) if frame else (0, 0)


def _leaving_of_caller() -> Leaving:
    """Of the frame that is letting go of a loop at this instant, and so has called a finalizer."""
    if (frame := _past_closing_generators(sys._getframe(1).f_back)) is None:
        return Leaving((0, 0))
    place, operation = place_of(frame), _operation(frame, frame.f_lasti)
    if operation in _BREAKS:
        return Leaving(place, by_break=True)
    # The traceback of a caught error keeps a function's variables, and so a loop among them, until here.
    recent = [_operation(frame, frame.f_lasti - back) for back in _AFTER_EXCEPT_BYTES]
    if operation == "RERAISE" or "POP_EXCEPT" in recent:
        return Leaving(place, by_error=True)
    # Searching for a traceback visits every object, so first see whether anything else refers to the frame.
    if sys.getrefcount(frame) > _OWN_REFERENCES and frame.f_lasti in _failed_instructions(frame):
        return Leaving(place, by_error=True)
    # With no error, FOR_ITER is where a `zip` or an `islice` around the loop has ended.
    return Leaving(place, by_break=operation == "FOR_ITER")


def _count_own_references() -> int:
    """What `getrefcount` says of a running frame that one variable holds."""
    frame = sys._getframe()
    count = sys.getrefcount(frame)
    del frame
    return min(count, 3)  # a debugger may hold this one too


_OWN_REFERENCES = _count_own_references()


def _past_closing_generators(frame: FrameType | None) -> FrameType | None:
    """A generator around our loop, such as tqdm's, is being closed for a reason that its own caller shows."""
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR:
        # At the end of a `finally`, only the traceback says where the exception came from.
        is_after_finally = _operation(frame, frame.f_lasti) == "RERAISE"
        origins = _failed_instructions(frame) if is_after_finally else [frame.f_lasti]
        if not any(_operation(frame, each) in _AT_A_YIELD for each in origins):
            break
        frame = frame.f_back
    return frame


def _operation(frame: FrameType, offset: int) -> str:
    return opname[frame.f_code.co_code[max(offset, 0)]]


def _failed_instructions(frame: FrameType) -> list[int]:
    """Python hides an error on its way from a finalizer, but its traceback points at the frame already."""
    return [each.tb_lasti for each in gc.get_referrers(frame) if type(each) is TracebackType]


class Loop(Iterator[Any]):
    """A generator that calls `on_leave` when a `for` over it ends early, even if a variable holds it."""

    def __init__(
        self, generator: Generator[Any], on_leave: Callable[[Leaving], None], length: int | None
    ) -> None:
        self.generator, self.on_leave, self._length = generator, on_leave, length

    def __len__(self) -> int:
        """Of the whole pass, also on a resume. Loggers that wrap a loader ask for it."""
        if self._length is None:
            raise TypeError(
                "only run.batches has a length, and only if its loader has one or limit= is given"
            )
        return self._length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        iterator = _ForStatements(self.generator)
        iterator.loop = self
        return iterator

    def __next__(self) -> Any:
        return next(self.generator)

    def close(self) -> None:
        self.generator.close()


class _ForStatements(itertools.chain):  # type: ignore[type-arg]
    """The iterator that one `for` statement alone holds. As a `chain`, it adds no Python call to a step."""

    __slots__ = ("loop",)
    loop: Loop

    def __del__(self) -> None:
        if inspect.getgeneratorstate(self.loop.generator) == inspect.GEN_SUSPENDED:
            self.loop.on_leave(_leaving_of_caller())
