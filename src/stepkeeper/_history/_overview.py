"""What a run's folder says about it at this moment."""

import contextlib
import functools
import shutil
import socket
import time
from typing import Literal

from stepkeeper._base import format_secs, pid_space, process_exists
from stepkeeper.checkpoint import (
    STALL_SECS,
    CheckpointError,
    Divergence,
    FolderStorage,
    read_head,
    rescued_step,
)

from ._attempts import KILLED, History, noting_faults
from ._folder import RunFolder, RunFolderError, read_json
from ._records import RANK_ERROR, AttemptRecord, Ending, Part, RankRecord
from ._requests import STOP_COMMAND, is_asked_to_stop

# Far longer than the time between two heartbeats, to allow for cached files and clocks that differ.
SILENT_SECS = 90
# A step is overdue after this long, and this many times the usual.
_OVERDUE_SECS, _OVERDUE_STEPS = 10, 3

_FULL_BYTES = 64 << 10

State = Literal["running", "silent", "killed", "ended"]


class Overview:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.storage = folder, folder.storage
        folder.require()
        is_locked = self._read()
        if self.state == "killed":
            is_locked = self._read()  # it may have recorded its ending, and gone, since the first reading
        if self.state == "killed":
            self.last.ending = KILLED
        self._committed = self.storage.committed()
        self.checkpoints = list(self._committed)
        self.rescued_step = rescued_step(self.storage) if self.state != "running" else None
        # What was saved is not lost by moving the checkpoints elsewhere.
        entered = self.history.last_entered
        saved_step = max([*self.checkpoints, self.rescued_step or 0, (entered and entered.saved_step) or 0])
        self.is_over = self.last.ending is not None or (self.state == "silent" and not is_locked)
        self.accounts = self.history.accounts(saved_step if self.is_over else None)
        self.account = sum(self.accounts, self.history.earlier)
        self.crashes = self.history.crashes(self.accounts)

    @property
    def step(self) -> int:
        entered = self.history.last_entered
        return entered.now.step if entered else max(self.checkpoints, default=0)

    @property
    def trainer_step(self) -> int | None:
        """At which a trainer that owns the loop has saved last."""
        return self.newest.attempt.saved_step if self.newest.has_trainer else None

    def was_cut_off(self, attempt: AttemptRecord | None) -> bool:
        """Whether it may have gone on a little after it was last heard from."""
        return attempt is not None and (attempt.ending or (self.is_over and KILLED)) == KILLED

    @property
    def is_restarting(self) -> bool:
        """Whether its launcher lives on after a crash. That is seen only on its own machine."""
        last = self.last
        if not (last.ending and last.ending.is_crash and last.launcher_pid):
            return False
        return last.pid_space == pid_space() and process_exists(last.launcher_pid)

    @property
    def overdue_secs(self) -> float | None:
        """How long ago a live run last ended a step, if that is unusually long."""
        if self.state != "running" or self.last.first_step is None:
            return None
        secs = self.newest.secs_since_step
        return secs if secs > max(_OVERDUE_SECS, _OVERDUE_STEPS * self.last.secs_per_step) else None

    @property
    def stopping(self) -> str | None:
        """Why an attempt that has not ended yet was asked to stop."""
        if self.last.ending:
            return None
        if is_asked_to_stop(self.folder, self.last.token):
            return STOP_COMMAND.detail
        return None if self.last.first_step is None else self.newest.stopping

    @functools.cached_property
    def diverged(self) -> Divergence | None:
        """Of the newest checkpoint."""
        with contextlib.suppress(CheckpointError, OSError):  # `inspect` is there to name damage
            return read_head(self._committed[self.checkpoints[-1]]).diverged if self.checkpoints else None
        return None

    @property
    def disk_trouble(self) -> str | None:
        """A full or stalled disk may also keep the run from saying so."""
        if self.state == "ended":
            return None
        if self.state != "killed" and self.last.first_step is not None and self.newest.disk_trouble:
            return self.newest.disk_trouble
        if not isinstance(self.storage, FolderStorage):
            return None
        space = shutil.disk_usage(self.folder.path)
        if space.used and space.free < _FULL_BYTES:  # a mount that knows no sizes gives zeros
            return "full, so the run may have been unable to record how far it is, or how it ended"
        if self.state == "killed":
            return None
        for step, folder in self.storage.being_written():
            with contextlib.suppress(FileNotFoundError):  # it has ended meanwhile
                changed = max(path.stat().st_mtime for path in [folder, *folder.iterdir()])
                if min(time.time() - changed, self.silent_secs) >= STALL_SECS:
                    secs = format_secs(round(time.time() - changed))
                    return f"the write of step {step:,} has stood still for {secs}"
        return None

    @functools.cached_property
    def ending(self) -> Ending | None:
        """Of the last attempt. If rank 0 was killed before it could name a rank that failed, that one's."""
        if self.last.ending == KILLED and self.detailed is self.last:
            for rank, record in self.ranks.items():
                own = record.attempt.ending
                if own and own.kind in ("error", "stalled") and not own.blames_a_rank:
                    return Ending("error", f"{RANK_ERROR}rank {rank} failed: {own.detail}")
        return self.last.ending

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
        self.folder.fetch(
            *(self.folder.totals(self.detailed.number, rank) for rank in range(self.detailed.ranks))
        )
        for rank in range(self.detailed.ranks):
            with noting_faults(self.history.faults):
                ranks[rank] = read_json(self.folder.totals(self.detailed.number, rank), RankRecord)
        return ranks

    @property
    def lead(self) -> RankRecord:
        return self.ranks.get(0) or RankRecord(self.detailed)

    @functools.cached_property
    def newest(self) -> RankRecord:
        """Rank 0's record of the last attempt that entered the run, with or without a step."""
        if (entered := self.history.last_entered) and entered is not self.detailed:
            with contextlib.suppress(FileNotFoundError, RunFolderError):
                return read_json(self.folder.totals(entered.number, 0), RankRecord)
        return self.lead

    @property
    def steps_per_sec(self) -> float | None:
        """Lately while it runs, and over its last attempt once it has ended."""
        if self.last.ending is None:
            return self.lead.steps_per_sec if self.detailed is self.last else None
        secs = self.detailed.secs_per_step
        return 1 / secs if secs else None

    def parts(self) -> list[tuple[str, float, float]]:
        """Each part of the wall time with its seconds and its share: training, then the largest first."""
        parts = sorted(self.account.parts.items(), key=lambda part: (part[0] != Part.TRAINING, -part[1]))
        return [(name, secs, secs / self.account.secs) for name, secs in parts if secs > 0]

    def largest_loss(self) -> tuple[str, float, float] | None:
        return next((part for part in self.parts() if part[0] != Part.TRAINING), None)

    def _read(self) -> bool:
        """Return whether the folder is locked."""
        # Before and after, or a run that starts or ends meanwhile would pass for killed.
        was_locked = self.storage.is_locked()
        self.folder.refresh()
        self.history = history = History.read(self.folder)
        if not history.attempts:
            unknown = f"{self.folder.location!r} is not the folder of a run"
            raise RunFolderError(next(iter(history.faults), unknown))
        self.last = history.attempts[-1]
        is_locked = was_locked or self.storage.is_locked()
        self.state: State = self._judge(is_locked)
        return is_locked

    def _judge(self, is_locked: bool) -> State:
        last, is_silent = self.last, self.silent_secs >= SILENT_SECS
        if last.ending:
            return "ended"
        # A free lock proves nothing: not every mount shows another's locks.
        if not is_locked and last.host == socket.gethostname():
            is_gone = not process_exists(last.pid) if last.pid_space == pid_space() else is_silent
            if is_gone:
                return "killed"
        return "silent" if is_silent else "running"
