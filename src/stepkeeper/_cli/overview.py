"""What a run's folder says about it at this moment."""

import contextlib
import functools
import socket
import time
from pathlib import Path
from typing import Literal

from stepkeeper._observe.folder import RunFolder, RunFolderError
from stepkeeper._observe.history import KILLED, History
from stepkeeper._observe.records import TRAINING, AttemptRecord, RankRecord
from stepkeeper.checkpoint._directory import Directory

# Far longer than the time between two heartbeats, to allow for cached files and clocks that differ.
SILENT_SECS = 90

State = Literal["running", "silent", "killed", "ended"]


class Overview:
    def __init__(self, path: Path) -> None:
        self.folder = folder = RunFolder(path)
        if not path.is_dir():
            raise RunFolderError(f"{str(path)!r} {'is not a folder' if path.exists() else 'does not exist'}")
        # Before and after, or a run that starts or ends meanwhile would pass for killed.
        was_locked = folder.is_locked()
        self.history = history = History.read(folder)
        if not history.attempts:
            raise RunFolderError(next(iter(history.faults), f"{str(path)!r} is not the folder of a run"))
        self.last = history.attempts[-1]
        self.state = self._judge(was_locked or folder.is_locked())
        if self.state == "killed":
            self.last.ending = KILLED
        self.checkpoints = list(Directory(folder.checkpoints).committed())
        self.accounts = history.accounts(
            None if self.last.ending is None else max(self.checkpoints, default=0)
        )
        self.account = sum(self.accounts, history.earlier)

    @property
    def step(self) -> int:
        entered = [attempt for attempt in self.history.attempts if attempt.first_step is not None]
        return entered[-1].now.step if entered else max(self.checkpoints, default=0)

    @property
    def silent_secs(self) -> float:
        return max(time.time() - self.last.updated, 0)

    @functools.cached_property
    def detailed(self) -> AttemptRecord:
        """The newest attempt that took a step: one that only restarted a finished run has little to show."""
        return next((each for each in reversed(self.history.attempts) if each.steps_taken), self.last)

    @functools.cached_property
    def ranks(self) -> dict[int, RankRecord]:
        """The records of the `detailed` attempt, from those ranks that left one."""
        ranks = {}
        for rank in range(self.detailed.ranks):
            with contextlib.suppress(FileNotFoundError):
                try:
                    ranks[rank] = RankRecord.read(self.folder.totals(self.detailed.number, rank))
                except RunFolderError as error:
                    self.history.faults.append(str(error))
        return ranks

    @property
    def lead(self) -> RankRecord:
        return self.ranks.get(0) or RankRecord(self.detailed)

    @property
    def steps_per_sec(self) -> float | None:
        """Lately while it runs, and over its last attempt once it has ended."""
        if self.last.ending is None:
            return self.lead.steps_per_sec if self.detailed is self.last else None
        secs = self.detailed.secs_per_step
        return 1 / secs if secs else None

    def parts(self) -> list[tuple[str, float, float]]:
        """Each part of the wall time with its seconds and its share: training, then the largest first."""
        parts = sorted(self.account.parts.items(), key=lambda part: (part[0] != TRAINING, -part[1]))
        return [(name, secs, secs / self.account.secs) for name, secs in parts if secs > 0]

    def largest_loss(self) -> tuple[str, float, float] | None:
        return next((part for part in self.parts() if part[0] != TRAINING), None)

    def _judge(self, is_locked: bool) -> State:
        if self.last.ending:
            return "ended"
        if not is_locked and self.last.host == socket.gethostname():
            return "killed"
        return "running" if self.silent_secs < SILENT_SECS else "silent"
