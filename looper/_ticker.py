"""A thread that no stop request ends: it has to see the run through its last checkpoint."""

import time
from collections.abc import Callable

from stepkeeper._base._latch import Latch
from stepkeeper._base._threads import Thread


class Ticker:
    def __init__(self, name: str, interval_secs: float, tick: Callable[[], None]) -> None:
        self._interval_secs, self._tick = interval_secs, tick
        self._woken, self._over = Latch(), Latch()
        self._thread = Thread(self._run, name=name)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        self._over.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        start = time.monotonic()
        while True:
            # More often at first, so that a short run is seen as well as a long one.
            secs = min(0.1 + (time.monotonic() - start) / 50, self._interval_secs)
            if self._woken.wait(secs, self._over):
                self._woken = Latch()
            if self._over.is_set:
                return
            self._tick()
