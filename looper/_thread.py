"""A looper on a thread of its own."""

import threading
import types
from collections.abc import Callable, Coroutine, Generator, Iterable, Mapping
from typing import Any, Literal

from stepkeeper.coordinator import Coordinator, _exit
from stepkeeper.coordinator._durations import Duration
from stepkeeper.coordinator._members import Member
from stepkeeper.looper._looper import Hooks, Life, bind, name_of
from stepkeeper.stats._collector import CPU

Backend = Literal["asyncio", "trio"]


class LooperThread(threading.Thread, Hooks):
    """A daemon thread that calls `target`, or `run_loop`, until `coord` stops.

    With `timer_interval_secs=None` it ticks back to back. With an interval, the first tick is immediate
    and the rest keep that rate; ticks that come due during a long one are skipped and counted. An error
    stops `coord`. An `async def` target is awaited, on an event loop of this thread's own (`backend`).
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
        self._call = bind(target, args, kwargs)
        super().__init__(name=name or name_of(self if target is None else target), daemon=True)
        self.__life = Life(coord, timer_interval_secs, self.name, device)
        self.__backend = backend
        self.__member = Member(self)
        self.__stop = coord._stop
        # Subclasses written for TensorFlow read these two.
        self._coord = coord
        self._timer_interval_secs = timer_interval_secs
        if type(self).run is LooperThread.run:  # another `run` may go on after ours has ended
            self._stepkeeper_member = self.__member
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
    ) -> "LooperThread":
        """Make a `LooperThread`, start it and return it."""
        looper = LooperThread(
            coord, timer_interval_secs, target, args, kwargs, name=name, device=device, backend=backend
        )
        looper.start()
        return looper

    def start(self) -> None:
        if not self.__member.started.is_set:
            self.__begin()
        try:
            super().start()
        except RuntimeError:
            if self.ident is None:  # the system has no more threads to give
                self.__end()
            raise

    def run(self) -> None:
        if not self.__member.started.is_set:
            self.__begin()
        self.__member.ident = threading.get_ident()
        life = self.__life.live(self, self.__stop.requested, on_event_loop=False)
        try:
            life.send(None)
        except StopIteration:
            pass
        else:
            self.__continue_on_event_loop(life)
        finally:
            self.__end()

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
        # Bound now, so that a stop reaches this looper even if `clear_stop` follows at once.
        self.__stop = self._coord._stop
        _exit.arm()
        _exit.running[self.__member] = self._coord.request_stop
        self.__member.begin()

    def __end(self) -> None:
        _exit.running.pop(self.__member, None)
        self.__member.coroutine = None
        self.__member.ended.set()

    def __continue_on_event_loop(self, life: Coroutine[Any, Any, None]) -> None:
        import anyio

        @types.coroutine
        def resume() -> Generator[Any, Any, None]:
            # `await` refuses a coroutine that has been started by hand.
            yield from life.__await__()

        async def main() -> None:
            await resume()

        self.__member.coroutine = life
        try:
            anyio.run(main, backend=self.__backend)
        except BaseException as error:
            # Nobody else can cancel this loop, so a cancellation that ends it is the target's own failure.
            self._coord._report(error, "looper failed", looper=self.name)
