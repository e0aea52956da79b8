"""A run's checkpoints: the user's state, and with it the run's own."""

import logging
import shutil
import threading
import time
from collections.abc import MutableMapping
from typing import Any, Protocol

from stepkeeper.checkpoint import Checkpointer, CheckpointError
from stepkeeper.checkpoint._arena import nbytes_of
from stepkeeper.checkpoint._encode import encode
from stepkeeper.checkpoint._position import DataPosition
from stepkeeper.checkpoint._writer import Snapshot
from stepkeeper.coordinator import Coordinator
from stepkeeper.coordinator._log import log
from stepkeeper.coordinator._team import Team
from stepkeeper.looper._pace import Pace

# The name under which a checkpoint holds the run's own state.
OWN_NAME = "stepkeeper"

# Assumed until a save has been timed.
_SLOW_DISK_BYTES_PER_SEC = 100e6


class Companion(Protocol):
    """Something kept outside the checkpoints that has to stay in step with them, as the metrics do."""

    def state(self) -> Any:
        """Plain values to store. Called on the training thread with each snapshot."""

    def before_commit(self) -> None:
        """Make durable all that the checkpoint will vouch for. Called on the writer's thread."""


class Keeper:
    """The step driver's `Saver`."""

    def __init__(
        self,
        checkpointer: Checkpointer,
        state: MutableMapping[str, Any],
        pace: Pace,
        position: DataPosition,
        coord: Coordinator,
        team: Team,
    ) -> None:
        self._checkpointer, self._state, self._pace = checkpointer, state, pace
        self._position, self._coord, self._team = position, coord, team
        checkpointer._use_team(team)
        checkpointer._restorer.adds_missing_names = True  # such as a name that the program adds as it trains
        self._writes = coord.stats.series("checkpoint/write")
        for name in ("checkpoint", "checkpoint/hold"):
            coord.stats.series(name).allocator = checkpointer._arena.allocator_name
        self._best: tuple[int, float] | None = None
        self._logged: Any = None
        self._stall_secs = 0.0
        self._measured_secs: float | None = None
        self._earlier_secs: float | None = None  # as the attempt before measured it
        self._nbytes = 0
        self.companions: dict[str, Companion] = {}
        self.last_write_failed = self.best_was_logged = False
        self._thread = threading.current_thread()
        self.saved_step: int | None = None  # of the newest durable checkpoint
        best = checkpointer._retention.best
        self.best_name = best[0] if best else None

    def open(self, resume: bool | int) -> dict[str, Any] | None:
        """Take the directory and restore. Return the run's own state, if there was a checkpoint."""
        checkpointer, agree = self._checkpointer, self._team.agree
        agree("open", self._measure_state, lambda _: None)
        agree("open", lambda: None, lambda _: self._claim(resume))
        if self._team.size > 1:
            self._check_shared()
        everything: dict[str, Any] = {**self._state, OWN_NAME: None}
        self.saved_step = checkpointer.restore(everything, None if isinstance(resume, bool) else resume)
        if self.saved_step is None:
            return None
        own: dict[str, Any] = everything.pop(OWN_NAME)
        self._state.update(everything)
        step = self.saved_step
        best = agree("open", lambda: None, lambda _: self._go_on_from(step))
        self._best = best and tuple(best)
        self._pace.step, self._pace.epoch, self._earlier_secs = step, own["epoch"], own["save_secs"]
        self._resume_position(own["position"])
        return own

    def close(self) -> None:
        self._state, self._logged = {}, None
        self._checkpointer.close()

    def save_secs(self) -> float:
        """How long a save takes from snapshot to commit: the longest so far, or a cautious guess."""
        return self._measured_secs or self._earlier_secs or self._nbytes / _SLOW_DISK_BYTES_PER_SEC

    def note_metric(self, value: Any) -> None:
        """A value of the `keep_best` metric was logged. It may still be on a device: it is read later."""
        self._logged = value
        self.best_was_logged |= threading.current_thread() is self._thread
        self._pace.alert()

    def best_candidate(self) -> float | None:
        if self._logged is None:
            return None
        value = float(self._logged)
        better = self._checkpointer._retention.is_better(value, self._best[1] if self._best else None)
        self._logged = value if better else None
        return value if better else None

    def accept_best(self, value: float) -> None:
        self._best, self._logged = (self._pace.step, value), None

    def snapshot(self, memo: dict[str, Any]) -> Snapshot:
        self.wait()
        start, step = time.monotonic(), self._pace.step
        own = {
            "epoch": self._pace.epoch,
            "looped": self._pace.has_looped,
            "save_secs": self._measured_secs,
            "jobs": memo,
            "position": self._position.state(),
            "companions": {name: companion.state() for name, companion in self.companions.items()},
        }
        # A step that is saved again, at the end of its epoch say, stays the best.
        metrics = (
            {self.best_name: self._best[1]} if self.best_name and self._best and self._best[0] == step else {}
        )
        snapshot = self._checkpointer._snapshot(step, {**self._state, OWN_NAME: own}, metrics)
        snapshot.before_commit = self._before_commit
        self._stall_secs, self._nbytes = time.monotonic() - start, snapshot.nbytes
        return snapshot

    def write(self, snapshot: Snapshot) -> None:
        start, step, stall_secs = time.monotonic_ns(), snapshot.step, self._stall_secs

        def on_end(failure: BaseException | None) -> None:
            end = time.monotonic_ns()
            self._writes.record(start, end, failed=failure is not None)
            self.last_write_failed = failure is not None
            if failure is None:
                self.saved_step = step
                self._measured_secs = max(self._measured_secs or 0, stall_secs + (end - start) / 1e9)
            else:
                self._coord._stop.fail(failure)

        self._checkpointer._start_write(snapshot, on_end)
        self._checkpointer._written.wakers[self] = self._pace.alert  # a save that was put off may go then
        if not self.is_busy():
            self._pace.alert()

    def wait(self, timeout: float | None = None) -> None:
        with self._pace.waiting():
            self._checkpointer._written.wait(timeout)

    def is_busy(self) -> bool:
        return not self._checkpointer._written.is_set

    def _before_commit(self) -> None:
        for companion in self.companions.values():
            companion.before_commit()

    def _measure_state(self) -> None:
        """Refuses, now, whatever a save would."""
        leaves = [leaf for entry in encode(self._state).values() for leaf in entry.leaves]
        self._nbytes = sum(nbytes_of(leaf.dtype, leaf.shape) for leaf in leaves)

    def _claim(self, resume: bool | int) -> None:
        directory = self._checkpointer._directory
        if (directory.path.parent / ".lock").exists() and any(directory.path.parent.glob("step-*")):
            raise CheckpointError(
                f"{str(directory.path.parent)!r} holds checkpoints itself: give Run the folder above it"
            )
        self._checkpointer._claim()
        if resume is False and (steps := list(directory.committed())):
            raise CheckpointError(
                f"resume=False, but {str(directory.path)!r} has a checkpoint of step {steps[-1]}: "
                "choose another directory, or move that one away"
            )

    def _check_shared(self) -> None:
        directory = self._checkpointer._directory

        def leave_token(_: object) -> str:
            token = directory.stage(0) / f"{time.time_ns():x}"
            token.touch()
            return token.name

        def judge(seen: list[bool]) -> None:
            shutil.rmtree(directory.staging(0))
            if blind := [rank for rank, sees in enumerate(seen) if not sees]:
                raise CheckpointError(
                    f"ranks {blind} do not see rank 0's {str(directory.path)!r}: "
                    "all ranks need the same directory, on a file system that they share"
                )

        token = directory.staging(0) / self._team.agree("open", lambda: None, leave_token)
        self._team.agree("open", token.exists, judge)

    def _go_on_from(self, step: int) -> tuple[int, float] | None:
        if later := list(self._checkpointer._directory.committed(above=step)):
            advice = f"remove resume={step} before the next restart, or it rewinds again"
            log(logging.WARNING, f"rewound to step {step} and set steps {later} aside; {advice}")
        self._checkpointer.rewind(step)
        return self._checkpointer._best()

    def _resume_position(self, position: dict[str, Any]) -> None:
        restorer, team = self._checkpointer._restorer, self._team
        if restorer.saved_ranks == team.size:
            return self._position.resume(position)
        self._position.resume_elsewhere(position, own_streams=team.rank < restorer.saved_ranks)
        if team.rank == 0:
            differed = [name for name in restorer.names_that_differed if name != OWN_NAME]
            log(
                logging.WARNING,
                f"saved on {restorer.saved_ranks} ranks and resumed on {team.size}: an unfinished epoch "
                "starts again from its first batch, and new ranks keep their own random state"
                + (
                    f". {differed} differed by rank: rank r gets rank r % {restorer.saved_ranks}'s"
                    if differed
                    else ""
                ),
            )
