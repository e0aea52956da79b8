"""Noticing a rank that has been killed or frozen: each rank beats, and listens for the next one's beat."""

from collections.abc import Callable

from stepkeeper._base import Latch, Thread

from ._channel import Channel

# The timeout once a signal has come. Launchers kill 30 s after it, and the ranks should say why before then.
HURRIED_SECS = 20.0

_Told = Callable[[str], None]


class Heartbeat:
    """Calls `on_silence` if the next rank falls silent, and `on_lost` if the store itself does.

    Silence is counted in beats of our own, not on the clock, so suspending the whole job is not a failure.
    """

    def __init__(
        self, channel: Channel, rank: int, size: int, timeout_secs: float, on_silence: _Told, on_lost: _Told
    ) -> None:
        self._channel, self._rank, self._next = channel, rank, (rank + 1) % size
        self._on_silence, self._on_lost = on_silence, on_lost
        self.timeout_secs = timeout_secs
        self._interval = min(timeout_secs / 10, 2) if timeout_secs < float("inf") else timeout_secs
        self._beats = 0
        self._over = Latch()
        self._threads: list[Thread] = []
        self._start(self._beat)
        self._start(self._watch_store)

    def hurry(self) -> None:
        self.timeout_secs = min(self.timeout_secs, HURRIED_SECS)

    def stop(self) -> None:
        self._over.set()
        for thread in self._threads:
            thread.join(1)

    def _start(self, target: Callable[[], None]) -> None:
        thread = Thread(target, name="stepkeeper-heartbeat")
        thread.start()
        self._threads.append(thread)

    def _beat(self) -> None:
        def beat() -> int:
            self._channel.count(f"pulse/{self._rank}")
            self._beats += 1
            if self._channel.count("alarm", 0):  # the alarm's message is lost if its sender dies
                self.hurry()
            return self._channel.count(f"pulse/{self._next}", 0)

        try:
            if self._stands_still(beat):
                why = f"rank {self._next} has been silent for {self.timeout_secs:g} s"
                self._start(lambda: self._on_silence(why))
                # Beat on meanwhile, or the blame would fall on this rank or on the store.
                while not self._over.wait(self._interval):
                    beat()
        except Exception as error:
            self._on_lost(f"is gone ({error!s:.200})")

    def _watch_store(self) -> None:
        # This has a thread of its own, since a call to a frozen store never returns, whatever its timeout.
        if self._stands_still(lambda: self._beats, slack_secs=5):
            self._on_lost(f"has not answered for {self.timeout_secs:g} s")

    def _stands_still(self, read: Callable[[], int], slack_secs: float = 0) -> bool:
        last, still = -1, 0
        while not self._over.wait(self._interval):
            value = read()
            last, still = value, still + 1 if value == last else 0
            if still * self._interval >= self.timeout_secs + slack_secs:
                return True
        return False
