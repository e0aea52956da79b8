"""The snapshot that is held through slow work, which may outlast a launcher's grace period."""

import threading

from stepkeeper._loop._saver import Saver
from stepkeeper._ranks import Team
from stepkeeper.checkpoint import Snapshot


class HeldSnapshot:
    """It is written only if the alarm is raised before the training thread is back."""

    def __init__(self, saver: Saver, team: Team) -> None:
        self._saver, self._alarm = saver, team.alarm
        self._lock = threading.Lock()
        self._unwritten: Snapshot | None = None
        self.is_open = False
        team.on_alarm.subscribe(self._write)

    def open(self, snapshot: Snapshot) -> None:
        with self._lock:
            self._unwritten, self.is_open = snapshot, True
        if self._alarm.is_set:
            self._write()

    def close(self) -> tuple[Snapshot | None, bool]:
        """The snapshot if it is still unwritten, and whether it has been written."""
        with self._lock:
            snapshot, was_open = self._unwritten, self.is_open
            self._unwritten, self.is_open = None, False
        return snapshot, was_open and snapshot is None

    def _write(self) -> None:
        with self._lock:
            snapshot, self._unwritten = self._unwritten, None
            if snapshot is not None:
                self._saver.write(snapshot)
