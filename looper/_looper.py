"""What a looper does, written once as a coroutine that a thread or a task drives."""

import sys
import types
from collections.abc import Awaitable, Callable, Generator, Iterable, Mapping, Sequence
from inspect import isasyncgenfunction, isawaitable, isgeneratorfunction
from itertools import repeat, starmap
from time import monotonic_ns
from typing import Any

from stepkeeper._base import Duration, Latch, inside_partials, nanoseconds, to_seconds
from stepkeeper.coordinator import (
    Coordinator,
    asyncio_cancellation,
    control_of,
    current_member,
    is_cancellation,
    report_error,
    shielded,
    wait_async,
)
from stepkeeper.stats import BACKLOG, Laps

from ._schedule import Schedule, Tick


def name_of(target: object) -> str:
    target = inside_partials(target)
    return str(getattr(target, "__name__", type(target).__name__))


class LooperMethods:
    """What a subclass of `LooperThread` or `LooperTask` may override. Each may be `async def`."""

    # TensorFlow's names, which subclasses written for it read and set.
    _target: Callable[..., Any] | None
    _args: Sequence[Any]
    _kwargs: Mapping[str, Any]

    def start_loop(self) -> Any:
        """Called once, before the first tick."""

    def run_loop(self) -> Any:
        """One tick. By default, calls the target."""
        return None if self._target is None else self._target(*self._args, **self._kwargs)

    def stop_loop(self) -> Any:
        """Called once at the end if `start_loop` succeeded, after an error or a cancellation too."""

    def _stepkeeper_set_target(
        self, target: Callable[..., Any] | None, args: Iterable[Any] | None, kwargs: Mapping[str, Any] | None
    ) -> None:
        if not isinstance(args, Sequence):
            args = () if args is None else tuple(args)
        if target is None and (args or kwargs):
            raise ValueError("'args' and 'kwargs' need a 'target' to be passed to")
        if target is not None and not callable(target):
            raise TypeError(f"target must be a function, not the result of calling one; got {target!r}")
        for function in (target, self.start_loop, self.run_loop, self.stop_loop):
            if isgeneratorfunction(function) or isasyncgenfunction(function):
                raise TypeError(f"{name_of(function)!r} is a generator function: calling it runs none of it")
        self._target, self._args, self._kwargs = target, args, kwargs or {}

    def _stepkeeper_tick(self) -> Callable[[], Any]:
        """`run_loop`, or something that does the same at less cost per tick."""
        subclassed = LooperMethods not in type(self).__bases__  # a subclass may swap `_target` at any time
        replaced = getattr(self.run_loop, "__func__", None) is not LooperMethods.run_loop
        target, args, kwargs = self._target, self._args, self._kwargs
        if subclassed or replaced or target is None:
            return self.run_loop
        # Unlike `partial`, these see later changes to the arguments, as `run_loop` would.
        if kwargs:
            return lambda: target(*args, **kwargs)
        return starmap(target, repeat(args)).__next__ if args else target


@types.coroutine
def _ask_for_event_loop() -> Generator[None]:
    yield


class TickLoop:
    """Ticks a looper on a schedule until the coordinator stops.

    Without an event loop it blocks where it would await. It suspends just once, when the looper first
    returns something to await; its thread then carries on with it inside an event loop.
    """

    def __init__(self, coord: Coordinator, interval: Duration | None, device: str, is_task: bool) -> None:
        if not isinstance(coord, Coordinator):
            raise ValueError(f"'coord' must be a stepkeeper Coordinator; got {coord!r}")
        self._interval_ns = 0
        if interval is not None:
            secs = to_seconds(interval, "timer_interval_secs", ", or None to loop continuously")
            self._interval_ns = nanoseconds(secs)
        self._coord = coord
        self._device = device
        self._on_event_loop = is_task

    async def run(self, looper: LooperMethods, get_tick: Callable[[], Any], name: str, stop: Latch) -> None:
        """`get_tick` returns what to call on each tick. It is asked only after `start_loop`."""
        self._series = self._coord.stats.series(name, self._device)
        try:
            if (result := looper.start_loop()) is not None:
                await self._settle(result)
        except BaseException as error:
            self._fail(error)
            return
        try:
            timer = Schedule(self._interval_ns, first=monotonic_ns())
            call = get_tick()
            if not self._interval_ns and not self._on_event_loop:
                await self._loop_continuously(call, stop)
                timer.advance(monotonic_ns())
            await self._loop_on_schedule(call, timer, stop)
        finally:
            try:
                if (result := looper.stop_loop()) is not None:
                    await self._settle(result, shield=not control_of(self._coord).stop.interrupts.twice)
            except BaseException as error:
                self._fail(error)

    async def _loop_on_schedule(self, call: Callable[[], Any], timer: Schedule, stop: Latch) -> None:
        tick = Tick(self._series, timer, control_of(self._coord).stop.is_clean)
        # Each loop catches for itself: leaving a coroutine turns a StopIteration into a RuntimeError.
        try:
            while not stop.is_set:
                left = (timer.due - monotonic_ns()) / 1e9
                is_stopped = await wait_async(stop, left) if self._on_event_loop else stop.wait(left)
                if is_stopped:
                    return
                if monotonic_ns() < timer.due:
                    continue  # an event loop's timer may round down
                with tick:
                    if (result := call()) is not None:
                        await self._settle(result)
        except BaseException as error:
            self._fail(error)

    async def _loop_continuously(self, call: Callable[[], Any], stop: Latch) -> None:
        """Tick back to back at one clock reading each, until the stop or the first awaitable."""
        laps = Laps(self._series)
        mark, now = laps.marks.append, monotonic_ns
        try:
            while not stop.is_set and not self._on_event_loop:
                self._series.fold()
                laps.restart()
                for _ in repeat(None, BACKLOG):
                    if stop.is_set:
                        return
                    if (result := call()) is not None and type(result) not in _PLAIN and isawaitable(result):
                        await self._settle(result)
                        mark(now())
                        return
                    mark(now())
        except BaseException as error:
            laps.end(failed=isinstance(error, Exception) and not control_of(self._coord).stop.is_clean(error))
            self._fail(error)
        finally:
            laps.close()

    async def _settle(self, result: Awaitable[Any] | object, shield: bool = False) -> None:
        if not isawaitable(result):
            return
        if not self._on_event_loop:
            self._on_event_loop = True
            await _ask_for_event_loop()
        if shield and (member := current_member.get()):
            with shielded() as member.shield:
                await result
        else:
            await result

    def _fail(self, error: BaseException) -> None:
        # On a thread with no event loop nothing can cancel us, so whatever was raised is an error.
        if self._on_event_loop and is_cancellation(error):
            if not _is_another_tasks(error):
                raise error
            cause, error = error, RuntimeError(f"{self._series.name!r} awaited something that was cancelled")
            error.__cause__ = cause
        self.report(error)

    def report(self, error: BaseException) -> None:
        series = self._series
        report_error(self._coord, error, "looper failed", looper=series.name, device=series.device)


def _is_another_tasks(cancellation: BaseException) -> bool:
    """asyncio also raises CancelledError in a task that merely awaits a cancelled one."""
    if not isinstance(cancellation, asyncio_cancellation()):
        return False
    return not sys.modules["asyncio"].current_task().cancelling()


# Common results of a target, which skip the much slower `isawaitable`.
_PLAIN = frozenset({bool, int, float, str, tuple, list, dict})
