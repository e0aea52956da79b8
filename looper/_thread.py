"""A looper on a thread of its own."""

import threading
import types
from collections.abc import Callable, Coroutine, Generator, Iterable, Mapping
from typing import Any, Literal

from stepkeeper._base import Duration, Thread
from stepkeeper.coordinator import Coordinator, Member, arm_exit, control_of, current_member, running_loopers
from stepkeeper.stats import CPU

from ._looper import LooperMethods, TickLoop, name_of

Backend = Literal["asyncio", "trio"]


class LooperThread(Thread, LooperMethods):
    """A daemon thread that calls `target`, or `run_loop`, until `coord` stops.

    An error in a tick stops `coord`, whose `join` raises it.

    Args:
        coord: the coordinator that stops and joins it.
        timer_interval_secs: None ticks back to back. With an interval, the first tick is immediate and the
            rest keep that rate; ticks that come due during a long one are skipped and counted.
        target: called on each tick. An `async def` is awaited, on an event loop of this thread's own.
        args, kwargs: passed to `target`.
        name: of the thread and of its records. By default, the target's.
        device: the device that its ticks are recorded under.
        backend: the event loop for an `async def`: "asyncio" or "trio".
    """

    def __init__(
        self,
        coord: Coordinator,
        timer_interval_secs: Duration | None,
        target: Callable[..., Any] | None = None,
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        *,
        name: str | None = None,
        device: str = CPU,
        backend: Backend = "asyncio",
    ) -> None:
        if backend not in ("asyncio", "trio"):
            raise ValueError(f'backend must be "asyncio" or "trio"; got {backend!r}')
        super().__init__(name=name or name_of(self if target is None else target))
        self._stepkeeper_set_target(target, args, kwargs)
        self.__tick_loop = TickLoop(coord, timer_interval_secs, device, is_task=False)
        self.__backend = backend
        self._stepkeeper_member = Member(self)
        # Subclasses written for TensorFlow read these two.
        self._coord = coord
        self._timer_interval_secs = timer_interval_secs
        coord.register_thread(self)

    @staticmethod
    def loop(
        coord: Coordinator,
        timer_interval_secs: Duration | None,
        target: Callable[..., Any],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        *,
        name: str | None = None,
        device: str = CPU,
        backend: Backend = "asyncio",
    ) -> LooperThread:
        """Make a `LooperThread`, start it and return it. The arguments are those of the class."""
        looper = LooperThread(
            coord, timer_interval_secs, target, args, kwargs, name=name, device=device, backend=backend
        )
        looper.start()
        return looper

    def start(self) -> None:
        if self._stepkeeper_member.started.is_set:
            raise RuntimeError("threads can only be started once")
        run = self.run  # perhaps a subclass's, which may never call ours or may go on after it
        # Ctrl-C can end `start` before or after the thread is born. Whoever takes this ends the member.
        turn = threading.Lock()

        def run_as_member() -> None:
            vars(self).pop("run", None)
            if turn.acquire(blocking=False):
                self.__as_member(run)

        try:
            self.__begin()
            vars(self)["run"] = run_as_member
            super().start()
        except BaseException:
            if turn.acquire(blocking=False):
                self.__end()
            raise

    def run(self) -> None:
        if current_member.get() is self._stepkeeper_member:
            self.__loop()
        else:  # called directly, to loop on the caller's thread
            self.__begin()
            self.__as_member(self.__loop)

    def isAlive(self) -> bool:
        return self.is_alive()

    def getName(self) -> str:
        return self.name

    def setName(self, name: str) -> None:
        self.name = name

    def isDaemon(self) -> bool:
        return self.daemon

    def setDaemon(self, daemonic: bool) -> None:
        self.daemon = daemonic

    def __begin(self) -> None:
        # The latch is bound now, so that a stop reaches this looper even if `clear_stop` follows at once.
        self.__stop = control_of(self._coord).stop.requested
        arm_exit()
        running_loopers[self._stepkeeper_member] = self.__stop_for_exit
        self._stepkeeper_member.begin()

    def __stop_for_exit(self) -> bool:
        """Request a stop because the interpreter is exiting, and return whether to wait for this looper."""
        self._coord.request_stop()
        return not control_of(self._coord).stop.interrupts.twice

    def __as_member(self, run: Callable[[], None]) -> None:
        self._stepkeeper_member.ident = threading.get_ident()
        outer = current_member.set(self._stepkeeper_member)
        try:
            run()
        finally:
            current_member.reset(outer)
            self.__end()

    def __end(self) -> None:
        running_loopers.pop(self._stepkeeper_member, None)
        self._stepkeeper_member.end()

    def __loop(self) -> None:
        coroutine = self.__tick_loop.run(self, self._stepkeeper_tick, self.name, self.__stop)
        try:
            coroutine.send(None)
        except StopIteration:
            return
        self.__continue_on_event_loop(coroutine)

    def __continue_on_event_loop(self, coroutine: Coroutine[Any, Any, None]) -> None:
        import anyio

        @types.coroutine
        def resume() -> Generator[Any, Any]:
            # `await` refuses a coroutine that has been started by hand.
            yield from coroutine.__await__()

        async def main() -> None:
            await resume()

        self._stepkeeper_member.coroutine = coroutine
        try:
            anyio.run(main, backend=self.__backend)
        except BaseException as error:
            # Nobody else can cancel this loop, so a cancellation that ends it is the target's own failure.
            self.__tick_loop.report(error)
