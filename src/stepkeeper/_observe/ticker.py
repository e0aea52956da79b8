"""A thread that no stop request ends: it has to see the run through its last checkpoint."""

import threading
from collections.abc import Callable

from stepkeeper.coordinator._latch import Latch


class Ticker:
    def __init__(self, name: str, interval_secs: float, tick: Callable[[], None]) -> None:
        self._interval_secs, self._tick = interval_secs, tick
        self._woken, self._over = Latch(), Latch()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        self._over.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        while True:
            if self._woken.wait(self._interval_secs, self._over):
                self._woken = Latch()
            if self._over.is_set:
                return
            self._tick()
