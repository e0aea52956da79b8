"""A looper on the caller's event loop."""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from stepkeeper._base import Duration
from stepkeeper.coordinator import Coordinator, Member, control_of, current_member
from stepkeeper.stats import CPU

from ._looper import LooperMethods, TickLoop, name_of


class LooperTask(LooperMethods):
    """`LooperThread` as a task: the same arguments and methods, run by `await task.run()`.

    Cancelling it runs `stop_loop`, is not an error, and leaves the coordinator running.

    Args:
        coord: the coordinator that stops and joins it.
        timer_interval_secs: the time from one tick to the next, as for `LooperThread`. None is back to back.
        target: called on each tick. An `async def` is awaited, on the caller's event loop.
        args, kwargs: passed to `target`.
        name: of its records. By default, the target's.
        device: the device that its ticks are recorded under.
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
    ) -> None:
        self._stepkeeper_set_target(target, args, kwargs)
        self.name = name or name_of(self if target is None else target)
        self.__tick_loop = TickLoop(coord, timer_interval_secs, device, is_task=True)
        self._stepkeeper_member = Member(self)
        self._coord = coord
        self._timer_interval_secs = timer_interval_secs
        control_of(coord).members.add(self)

    def is_alive(self) -> bool:
        """Whether `run` has begun and not yet ended."""
        return self._stepkeeper_member.is_running()

    async def run(self) -> None:
        """Tick until the coordinator stops. An error goes to the coordinator, not to the caller."""
        member = self._stepkeeper_member
        if member.started.is_set:
            raise RuntimeError(f"the task {self.name!r} has been run already; make a new LooperTask")
        member.ident = threading.get_ident()
        stop = control_of(self._coord).stop.requested
        member.coroutine = self.__tick_loop.run(self, self._stepkeeper_tick, self.name, stop)
        outer = current_member.get()
        try:
            try:
                current_member.set(member)
                member.begin()
                await member.coroutine
            finally:
                self.__end(outer)
        except KeyboardInterrupt:  # a Ctrl-C may have cut `__end` short, and `join` would wait in vain
            self.__end(outer)
            raise

    def __end(self, outer: Member | None) -> None:
        current_member.set(outer)
        self._stepkeeper_member.end()
