"""The context manager and decorator behind `StepStatsCollector.span`."""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from time import monotonic_ns
from types import TracebackType
from typing import Any, TypeVar, cast

from stepkeeper.stats._series import BACKLOG, Series
from stepkeeper.stats._threads import current

F = TypeVar("F", bound=Callable[..., Any])


class Span:
    """Times a `with` block, or each call of a decorated function."""

    # No __init__: calling one would add a fifth to the cost of a span.
    __slots__ = ("series", "start")
    series: Series
    start: int

    def __enter__(self) -> None:
        now = monotonic_ns()
        if self.start:
            # This very object is open already, further up the stack or on another thread or task.
            self.series.overlaps.setdefault((id(self), id(sys._getframe(1))), []).append(now)
        else:
            self.start = now

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        end = monotonic_ns()
        series = self.series
        if series.overlaps and (key := (id(self), id(sys._getframe(1)))) in series.overlaps:
            start = series.overlaps[key].pop()
            if not series.overlaps[key]:
                del series.overlaps[key]
        else:
            start = self.start or end
            self.start = 0
        if kind is None:
            readings = series.spans
            readings += (start, end, current.id)
            if len(readings) > BACKLOG:
                series.fold()
        else:
            # Cancellation and interruption are not Exceptions, and are no fault of the block.
            series.record(start, end, failed=issubclass(kind, Exception))

    def __call__(self, function: F) -> F:
        return wrapped_in(self.fresh, function)

    def fresh(self) -> "Span":
        span = Span()
        span.series = self.series
        span.start = 0
        return span


def wrapped_in(context: Callable[[], "AbstractContextManager[None, Any]"], function: F) -> F:
    """Wrap `function` so that `context()` covers all of each call, awaited or iterated as it may be."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with context():
            return function(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        with context():
            return await function(*args, **kwargs)

    def iterate(*args: Any, **kwargs: Any) -> Any:
        with context():
            return (yield from function(*args, **kwargs))

    wrapper: Callable[..., Any] = call
    if inspect.iscoroutinefunction(function):
        wrapper = call_async
    elif inspect.isgeneratorfunction(function):
        wrapper = iterate
    return cast(F, functools.wraps(function)(wrapper))
