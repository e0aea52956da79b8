"""Waiting on a latch from asyncio or trio, with no thread and no polling.

Neither is imported here: the one that runs is loaded already, and a Ctrl-C in the middle of importing
asyncio leaves it broken for good.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stepkeeper._base import MAIN_THREAD_SLICE_SECS, Latch, on_main_thread

if TYPE_CHECKING:
    import asyncio


_Wake = Callable[[], object]


class _Sleepers(dict[object, _Wake]):
    """The tasks of one event loop that wait on one latch. One hand-over to the loop wakes them all."""

    def __init__(self, call_soon: Callable[[_Wake], object]) -> None:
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
    if loop := _asyncio_loop():
        if latch.is_set or (timeout is not None and timeout <= 0):
            await sys.modules["asyncio"].sleep(0)
            return latch.is_set
        future = loop.create_future()
        wake = functools.partial(_resolve, future)
        timer = None if timeout is None or math.isinf(timeout) else loop.call_later(timeout, wake)
        sleepers = _enlist(latch, loop, loop.call_soon_threadsafe, wake)
        if sleepers.nudge is None and on_main_thread():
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


async def wait_for_either(latch: Latch, timeout: float | None, other: Latch | None) -> bool:
    """`Latch.wait` for a task."""
    if other is None:
        return await wait_async(latch, timeout)
    either = Latch()
    latch.wakers[either] = other.wakers[either] = either.set
    try:
        return latch.is_set or other.is_set or await wait_async(either, timeout)
    finally:
        del latch.wakers[either], other.wakers[either]


def shielded() -> contextlib.AbstractContextManager[object]:
    """A block that cancel scopes do not reach into. On asyncio there are none unless anyio is in use."""
    # Not anyio itself, which many libraries import, and which would load its backend now.
    library = "anyio._backends._asyncio" if _asyncio_loop() else "trio"
    scope = getattr(sys.modules.get(library), "CancelScope", None)
    return scope(shield=True) if scope else contextlib.nullcontext()


def _asyncio_loop() -> asyncio.AbstractEventLoop | None:
    """The loop, if the caller is one of its tasks. trio, as a guest, runs on a loop but in no task of it."""
    module: Any = sys.modules.get("asyncio")
    if not hasattr(module, "current_task"):  # not imported, or another thread is importing it
        return None
    try:
        task: asyncio.Task[Any] | None = module.current_task()
    except RuntimeError:  # no loop is running
        return None
    return task.get_loop() if task else None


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


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def _enlist(latch: Latch, loop: object, call_soon: Callable[..., object], wake: _Wake) -> _Sleepers:
    sleepers = latch.wakers.get(loop)
    if not isinstance(sleepers, _Sleepers):
        sleepers = latch.wakers[loop] = _Sleepers(call_soon)
    sleepers[wake] = wake
    if latch.is_set:
        wake()
    return sleepers


def _discharge(latch: Latch, loop: object, sleepers: _Sleepers, wake: _Wake) -> None:
    del sleepers[wake]
    if not sleepers:
        del latch.wakers[loop]
        if sleepers.nudge:
            sleepers.nudge.cancel()
