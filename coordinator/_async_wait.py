"""Waiting on a latch from asyncio or trio, with no thread and no polling."""

import asyncio
import functools
import math
import sys
import threading
from collections.abc import Callable
from typing import Any

from stepkeeper.coordinator._latch import MAIN_THREAD_SLICE_SECS, Latch


class _Sleepers(dict[object, Callable[[], object]]):
    """The tasks of one event loop that wait on one latch. One hand-over to the loop wakes them all."""

    def __init__(self, call_soon: Callable[[Callable[[], None]], object]) -> None:
        self._call_soon = call_soon
        self.nudge: asyncio.TimerHandle | None = None

    def __call__(self) -> None:
        self._call_soon(self._wake_all)

    def _wake_all(self) -> None:
        for wake in list(self.values()):
            wake()

    def keep_awake(self, loop: asyncio.AbstractEventLoop) -> None:
        # asyncio, unlike trio, sleeps through a signal that lands on another thread.
        self.nudge = loop.call_later(MAIN_THREAD_SLICE_SECS, self.keep_awake, loop)


async def wait_async(latch: Latch, timeout: float | None = None) -> bool:
    """Wait until `latch` is set or `timeout` passes, and return whether it is set.

    Always lets other tasks run. Each loop's own primitives are used because anyio has no hand-over
    that is safe in a signal handler, and its cancel scopes make waking many tasks slow.
    """
    loop = asyncio._get_running_loop()
    if loop is not None and asyncio.current_task(loop) is not None:
        if latch.is_set or (timeout is not None and timeout <= 0):
            await asyncio.sleep(0)
            return latch.is_set
        future = loop.create_future()
        wake = functools.partial(_resolve, future)
        timer = None if timeout is None or math.isinf(timeout) else loop.call_later(timeout, wake)
        sleepers = _enlist(latch, loop, loop.call_soon_threadsafe, wake)
        if sleepers.nudge is None and threading.current_thread() is threading.main_thread():
            sleepers.keep_awake(loop)
        try:
            await future
        finally:
            if timer:
                timer.cancel()
            _discharge(latch, loop, sleepers, wake)
    else:
        await _wait_on_trio(latch, math.inf if timeout is None else timeout)
    return latch.is_set


async def wait_for_either(latch: Latch, timeout: float | None, other: Latch) -> bool:
    either = Latch()
    latch.wakers[either] = other.wakers[either] = either.set
    try:
        return latch.is_set or other.is_set or await wait_async(either, timeout)
    finally:
        del latch.wakers[either], other.wakers[either]


async def _wait_on_trio(latch: Latch, timeout: float) -> None:
    trio: Any = sys.modules["trio"]
    if latch.is_set or timeout <= 0:
        await trio.lowlevel.checkpoint()
        return
    token = trio.lowlevel.current_trio_token()
    event = trio.Event()
    wake = event.set
    sleepers = _enlist(latch, token, token.run_sync_soon, wake)
    try:
        with trio.move_on_after(timeout):
            await event.wait()
    finally:
        _discharge(latch, token, sleepers, wake)


def _resolve(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)


def _enlist(
    latch: Latch, loop: object, call_soon: Callable[..., object], wake: Callable[[], None]
) -> _Sleepers:
    sleepers = latch.wakers.get(loop)
    if not isinstance(sleepers, _Sleepers):
        sleepers = latch.wakers[loop] = _Sleepers(call_soon)
    sleepers[wake] = wake
    if latch.is_set:
        wake()
    return sleepers


def _discharge(latch: Latch, loop: object, sleepers: _Sleepers, wake: Callable[[], None]) -> None:
    del sleepers[wake]
    if not sleepers:
        del latch.wakers[loop]
        if sleepers.nudge:
            sleepers.nudge.cancel()
