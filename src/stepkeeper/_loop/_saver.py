"""A run's checkpoints: the user's state, and with it the run's own."""

import logging
import math
import threading
import time
from collections.abc import MutableMapping
from typing import Any, Protocol

from stepkeeper._base._log import log
from stepkeeper._data._position import DataPosition
from stepkeeper._loop._counters import StepCounters
from stepkeeper._ranks._team import Team
from stepkeeper._run import _entry
from stepkeeper.checkpoint import Checkpointer, _retry
from stepkeeper.checkpoint._committer import BestSoFar
from stepkeeper.checkpoint._format._manifest import RUN_STATE_NAME
from stepkeeper.checkpoint._retention import Score, is_better
from stepkeeper.checkpoint._snapshot._arena import nbytes_of
from stepkeeper.checkpoint._state._encode import encode
from stepkeeper.checkpoint._writer import Snapshot
from stepkeeper.coordinator import Coordinator, StopReason

_POLL_SECS = 0.05


class Companion(Protocol):
    """Something kept outside the checkpoints that has to stay in step with them, as the metrics do."""

    def state(self) -> Any:
        """Plain values to store. Called on the training thread with each snapshot."""

    def before_commit(self) -> None:
        """Make durable all that the checkpoint will vouch for. Called on the writer's thread."""


class Saver:
    """The step driver's `SaverProtocol`."""

    def __init__(
        self,
        checkpointer: Checkpointer,
        state: MutableMapping[str, Any],
        counters: StepCounters,
        position: DataPosition,
        coord: Coordinator,
        team: Team,
    ) -> None:
        self._checkpointer, self._state, self._counters = checkpointer, state, counters
        self._position, self._team = position, team
        self._retention, self.retry = checkpointer._retention, checkpointer._retry
        self.retry.patience_secs = _retry.TRAINING_PATIENCE_SECS
        checkpointer._use_team(team)
        checkpointer._restorer.adds_missing_names = True  # such as a name that the program adds as it trains
        self._writes = coord.stats.series("checkpoint/write")
        for name in ("checkpoint", "checkpoint/hold"):
            coord.stats.series(name).allocator = checkpointer._arena.allocator_name
        self.standing = BestSoFar()
        self._accepted: Score | None = None  # the last value that beat the best
        self._scored_step = -1  # of the last checkpoint with such a value that `standing` includes
        self._logged: Any = None
        self._stall_secs = 0.0
        self._measured_secs: float | None = None
        self._earlier_secs: float | None = None  # as the attempt before measured it
        self._nbytes = 0
        self.companions: dict[str, Companion] = {}
        self.last_write_failed = self.best_was_logged = False
        self._thread = threading.current_thread()
        self.saved_step: int | None = None  # of the newest durable checkpoint
        self.handed_over_step = 0  # of the newest that is durable or on its way
        self._handed_over_best = False
        self._saved_at = time.monotonic()  # when the snapshot of `saved_step` was taken
        self.deadline = math.inf  # the time limit, on the monotonic clock
        self.failure: BaseException | None = None
        self._handled_step: int | None = None  # whose failure to be saved has been raised
        self.best_name = self._retention.best[0] if self._retention.best else None

    def open(self, resume: bool | int) -> dict[str, Any] | None:
        """Restore. Return the run's own state, if there was a checkpoint."""
        checkpointer, agree = self._checkpointer, self._team.agree
        directory = checkpointer._directory
        agree("open", self._measure_state, lambda _: None)
        asked = agree("open", lambda: None, lambda _: _entry.step_to_restore(directory, resume))
        if self._team.size > 1:
            _entry.check_shared(directory, self._team)
        everything: dict[str, Any] = {**self._state, RUN_STATE_NAME: None}
        self.saved_step = step = checkpointer.restore(everything, asked)
        self.standing = BestSoFar.parse(
            *agree("open", lambda: None, lambda _: self._go_on_from(step, resume))
        )
        if step is None:
            return None
        own: dict[str, Any] = everything.pop(RUN_STATE_NAME)
        self._state.update(everything)
        self._counters.step, self._counters.epoch, self._earlier_secs = step, own["epoch"], own["save_secs"]
        self.handed_over_step = step
        self._resume_position(own["position"])
        return own

    def close(self) -> None:
        """The lease stays until the run's ending is recorded."""
        self._state, self._logged = {}, None
        self.wait()
        self._checkpointer._free()

    def save_secs(self) -> float:
        """How long a save takes from snapshot to commit: the longest so far, or a cautious guess."""
        return self._measured_secs or self._earlier_secs or self._nbytes / _retry.SLOW_DISK_BYTES_PER_SEC

    def note_metric(self, value: Any) -> None:
        """A value of the `keep_best` metric was logged. It may still be on a device: it is read later."""
        self._logged = value
        self.best_was_logged |= threading.current_thread() is self._thread
        self._counters.alert()

    def best_candidate(self) -> float | None:
        if self._logged is None or self._retention.best is None:
            return None
        value, best = float(self._logged), self.score_to_beat()
        better = is_better(self._retention.best, value, best[1] if best else None)
        self._logged = value if better else None
        return value if better else None

    def score_to_beat(self) -> Score | None:
        """Once a value's checkpoint is written, the directory decides: it may turn out to have diverged."""
        if self._accepted and self._accepted[0] > self._scored_step:
            return self._accepted
        return self.standing.score_to_beat

    def accept_best(self, value: float) -> None:
        self._accepted, self._logged = (self._counters.step, value), None

    def drop_best(self) -> None:
        self._logged = None

    def is_irreplaceable(self) -> bool:
        return self._metrics() is not None or self._retention.is_milestone(self._counters.step)

    def snapshot(self, memo: dict[str, Any]) -> Snapshot:
        self._supersede()
        self.wait()
        start = time.monotonic()
        own = {
            "epoch": self._counters.epoch,
            "looped": self._counters.has_looped,
            "save_secs": self._measured_secs,
            "jobs": memo,
            "position": self._position.state(),
            "companions": {name: companion.state() for name, companion in self.companions.items()},
        }
        everything = {**self._state, RUN_STATE_NAME: own}
        snapshot = self._checkpointer._snapshot(self._counters.step, everything, self._metrics())
        snapshot.before_commit = self._before_commit
        self._stall_secs, self._nbytes = time.monotonic() - start, snapshot.nbytes
        return snapshot

    def write(self, snapshot: Snapshot) -> None:
        start, step, stall_secs = time.monotonic_ns(), snapshot.step, self._stall_secs
        is_best = snapshot.metrics is not None

        def on_end(standing: BestSoFar | None, failure: BaseException | None) -> None:
            self._writes.record(start, time.monotonic_ns(), failed=standing is None)
            self.last_write_failed = standing is None
            if standing is not None:
                self.standing, self.saved_step, self._saved_at = standing, step, start / 1e9
                self._measured_secs = max(self._measured_secs or 0, stall_secs + self.retry.last_secs)
                if is_best:
                    self._scored_step = step
            elif self.failure is None and step != self._handled_step:
                self.failure = failure

        self.handed_over_step, self._handed_over_best, self.last_write_failed = step, is_best, False
        self._checkpointer._start_write(snapshot, on_end)
        self._checkpointer._written.wakers[self] = self._counters.alert  # a save that was put off may go then
        if not self.is_busy():
            self._counters.alert()

    def wait(self, timeout: float | None = None) -> None:
        with self._counters.waiting():
            self._checkpointer._written.wait(timeout)

    def wait_while_healthy(self, to_save: bool) -> None:
        will_be_dropped = to_save and self._supersede()
        while self.is_busy() and not self.retry.has_stalled:
            if self.retry.failing_secs >= _retry.BLIP_SECS and not will_be_dropped:
                return
            self.wait(_POLL_SECS)

    def is_busy(self) -> bool:
        return not self._checkpointer._written.is_set

    def begin_last_save(self, reason: StopReason | None) -> None:
        now = time.monotonic()
        # Waiting for the disk is worth as long as it would take to do the unsaved steps again.
        secs = max(now - self._saved_at, _retry.WAITING_PATIENCE_SECS)
        if reason and reason.kind in ("signal", "time_limit"):
            secs = max(secs, _retry.TRAINING_PATIENCE_SECS)  # whoever ends the job says how long there is
        if self._counters.step == self._handled_step:
            secs = 0
        self.retry.give_up_after(min(secs, max(self.deadline - now, _retry.BLIP_SECS)))

    def end_last_save(self) -> BaseException | None:
        self.wait()
        self.retry.give_up_after(None)
        failure, self.failure = self.failure, None
        if failure is not None:
            self._handled_step = self._counters.step
        return failure

    def insist(self) -> None:
        self._handled_step = None

    def _metrics(self) -> dict[str, float] | None:
        if self.best_name and self._accepted and self._accepted[0] == self._counters.step:
            return {self.best_name: self._accepted[1]}
        return None

    def _supersede(self) -> bool:
        """Let a save of this step stand in for a write that keeps failing, if it can."""
        step = self.handed_over_step
        is_needed = self._retention.is_milestone(step) and step != self._counters.step
        is_needed |= self._handed_over_best and self._metrics() is None
        if not is_needed:
            self.retry.supersede()
        return not is_needed

    def _before_commit(self) -> None:
        for companion in self.companions.values():
            companion.before_commit()

    def _measure_state(self) -> None:
        """Refuses, now, whatever a save would."""
        leaves = [leaf for entry in encode(self._state).values() for leaf in entry.leaves]
        self._nbytes = sum(nbytes_of(leaf.dtype, leaf.shape) for leaf in leaves)

    def _go_on_from(self, step: int | None, resume: bool | int) -> BestSoFar:
        if step is None:
            self._checkpointer._refuse_a_lower(0)  # here, so that no save has to list the directory
        else:
            _entry.go_on_from(self._checkpointer, step, resume)
        return self._checkpointer._committer.survey()

    def _resume_position(self, position: dict[str, Any]) -> None:
        restorer, team = self._checkpointer._restorer, self._team
        if restorer.saved_ranks == team.size:
            return self._position.resume(position)
        self._position.resume_elsewhere(position, own_streams=team.rank < restorer.saved_ranks)
        if team.rank == 0:
            differed = [name for name in restorer.names_that_differed if name != RUN_STATE_NAME]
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
