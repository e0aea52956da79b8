"""Checkpoints as the step driver sees them, and the snapshot that it holds through slow work."""

import threading
from typing import Any, Protocol

from stepkeeper.coordinator import StopReason


class SaverProtocol(Protocol):
    """What `Run` hands the driver."""

    last_write_failed: bool  # or was dropped for a newer one
    failure: BaseException | None  # of a write that was given up, until it is taken
    best_was_logged: bool  # on the training thread, since the last meeting

    def snapshot(self, memo: dict[str, Any]) -> Any:
        """Wait for the last write, then copy the state and `memo`. The result has `nbytes`."""

    def write(self, snapshot: Any) -> None:
        """Start writing in the background."""

    def wait(self) -> None: ...

    def wait_while_healthy(self, to_save: bool) -> None:
        """Wait for the write under way, unless it stalls or keeps failing. A save may take its place."""

    def is_busy(self) -> bool: ...

    def is_irreplaceable(self) -> bool:
        """Whether this step is the best or a milestone, so that no later save could stand in for it."""

    def begin_last_save(self, reason: StopReason | None) -> None:
        """Training is over, so a failing write is tried often, and for as long as is worth it."""

    def end_last_save(self) -> BaseException | None:
        """Wait for the write, and take the failure if there was one."""

    def insist(self) -> None:
        """The user asks for a save, and so wants to hear of its failure, whatever they handled before."""

    def best_candidate(self) -> float | None:
        """The value just logged for `keep_best`, if it beats the best so far."""

    def accept_best(self, value: float) -> None: ...

    def drop_best(self) -> None: ...


class HeldSnapshot:
    """A snapshot that is written only if the run is told to end before the training thread is back."""

    def __init__(self, saver: SaverProtocol) -> None:
        self._saver = saver
        self._lock = threading.Lock()
        self._snapshot: Any = None
        self._alarmed = False
        self.is_open = False

    def open(self, snapshot: Any) -> None:
        with self._lock:
            self._snapshot, self.is_open = snapshot, True
        if self._alarmed:
            self.on_alarm()

    def on_alarm(self) -> None:
        with self._lock:
            self._alarmed = True
            snapshot, self._snapshot = self._snapshot, None
            if snapshot is not None:
                self._saver.write(snapshot)

    def close(self) -> tuple[Any, bool]:
        """The snapshot if it is still unwritten, and whether it has been written."""
        with self._lock:
            snapshot, was_open = self._snapshot, self.is_open
            self._snapshot, self.is_open = None, False
        return snapshot, was_open and snapshot is None
