"""Taking a run's snapshots and having them written, and what that has cost."""

import time
from collections.abc import Callable, Mapping
from time import monotonic_ns
from typing import Any, NotRequired, TypedDict

from stepkeeper._base import Hook, log
from stepkeeper.checkpoint import CheckpointManager, Snapshot, WriteResult
from stepkeeper.coordinator import StopReason

from ._best import BestValue
from ._context import RunContext

CHECKPOINT = "checkpoint"  # the name of the job, and of its records
SNAPSHOT = f"{CHECKPOINT}/snapshot"  # the same, of the snapshots between checkpoints
_POLL_SECS = 0.05

# What a checkpoint stores of the boundary.
JobsState = TypedDict(
    "JobsState",
    {
        "finished": bool,
        "break": NotRequired[str | None],  # the loop that a `break` has just left
        "owed": list[str],
        "thens": NotRequired[dict[str, int]],  # by job, the step of a `then` that is under way
        "timers": dict[str, int],  # by job, the nanoseconds until it is due
        "snapshot_secs": NotRequired[float | None],  # what one costs
    },
)


# Given a `JobsState` and `Saver.save_secs`, it returns the user's state with the run's own beside it.
Collect = Callable[[JobsState, float | None], Mapping[str, Any]]


class Saver:
    def __init__(
        self, context: RunContext, checkpoints: CheckpointManager, collect: Collect, deadline: float
    ) -> None:
        """`deadline` is the time limit, on the monotonic clock."""
        self._counters, self._checkpoints, self._collect = context.counters, checkpoints, collect
        self._deadline, self._leads = deadline, context.leads
        # On the writer's thread: make durable all else that the checkpoint will vouch for.
        self.before_commit: Hook[[]] = Hook()
        # The same, before the launcher may write a snapshot: hand all else to the operating system.
        self.before_sharing: Hook[[]] = Hook()
        self.on_snapshot: Hook[[Snapshot]] = Hook()
        self._writes = context.stats.series("checkpoint/write")
        for name in (CHECKPOINT, f"{CHECKPOINT}/hold", SNAPSHOT):
            context.stats.series(name).name_allocator(checkpoints.allocator_name)
        self.best = BestValue(context, checkpoints)
        self.keep_every = checkpoints.retention.every
        self.save_secs: float | None = None  # from snapshot to commit, the longest so far
        self.nbytes, self.stall_secs = 0, 0.0  # of the last snapshot
        self.written_step = context.counters.step  # of the newest checkpoint that is durable or on its way
        self._is_writing_best = False
        self._saved_at = time.monotonic()  # when the snapshot of the newest durable one was taken
        self.last_write_failed = False  # or was dropped for a newer snapshot
        self.failure: BaseException | None = None  # of a write that was given up, until it is taken
        self._reported_step: int | None = None  # whose failure to be saved has been raised

    def is_irreplaceable(self) -> bool:
        """Whether this step is the best or a milestone, so that no later save could stand in for it."""
        return bool(self.best.metrics()) or self._checkpoints.retention.is_milestone(self._counters.step)

    def snapshot(self, jobs: JobsState, is_optional: bool = False) -> Snapshot:
        """Wait for the last write, then copy the state."""
        if not self.supersede() and (trouble := self._checkpoints.retry.trouble()) and self._leads:
            log.warning(f"training waits, since step {self.written_step:,} must be kept and {trouble}")
        self.wait()
        start = time.monotonic()
        state = self._collect(jobs, self.save_secs)
        snapshot = self._checkpoints.snapshot(self._counters.step, state, self.best.metrics(), is_optional)
        self.on_snapshot(snapshot)
        self.nbytes, self.stall_secs = snapshot.nbytes, time.monotonic() - start
        return snapshot._replace(before_commit=self.before_commit, before_sharing=self.before_sharing)

    def write(self, snapshot: Snapshot) -> None:
        """Start writing in the background."""
        start, step, is_best = monotonic_ns(), snapshot.step, snapshot.metrics is not None
        retry = self._checkpoints.retry

        def on_end(result: WriteResult) -> None:
            self._writes.record(start, monotonic_ns(), failed=not result.is_committed)
            self.last_write_failed = not result.is_committed
            if result.is_committed:
                self._saved_at = start / 1e9
                self.save_secs = max(self.save_secs or 0, self.stall_secs + retry.last_secs)
                if is_best:
                    self.best.note_commit(step)
            elif self.failure is None and step != self._reported_step:
                self.failure = result.failure

        self.written_step, self._is_writing_best, self.last_write_failed = step, is_best, False
        self._checkpoints.write(snapshot, on_end)
        self._checkpoints.written.call_when_set(self._counters.alert)  # a save that was put off may go then

    def supersede(self) -> bool:
        """Let a save of this step stand in for a write that keeps failing, if it can."""
        step = self.written_step
        is_milestone = self._checkpoints.retention.is_milestone(step) and step != self._counters.step
        if is_milestone or (self._is_writing_best and self.best.metrics() is None):
            return False
        self._checkpoints.retry.supersede()
        return True

    def is_busy(self) -> bool:
        return not self._checkpoints.written.is_set

    def wait(self, timeout: float | None = None) -> None:
        with self._counters.waiting():
            self._checkpoints.written.wait(timeout)

    def wait_while_healthy(self, to_save: bool) -> None:
        """Wait for the write under way, unless it stalls or keeps failing. A save may take its place."""
        retry, will_be_dropped = self._checkpoints.retry, to_save and self.supersede()
        while self.is_busy() and not retry.has_stalled:
            if retry.keeps_failing and not (will_be_dropped and retry.fails_promptly):
                return
            self.wait(_POLL_SECS)

    def begin_last_save(self, reason: StopReason | None) -> None:
        """Training is over, so a failing write is tried often, and for as long as is worth it."""
        if self._counters.step == self._reported_step:
            return self._checkpoints.retry.give_up_after(0)
        now, is_being_ended = time.monotonic(), reason is not None and reason.kind in ("signal", "time_limit")
        self._checkpoints.retry.begin_last_save(now - self._saved_at, is_being_ended, self._deadline - now)

    def take_failure(self) -> BaseException | None:
        """Wait for the last save, and hand over the failure of a write if there was one."""
        self.wait()
        self._checkpoints.retry.give_up_after(None)
        failure, self.failure = self.failure, None
        if failure is not None:
            self._reported_step = self._counters.step
        return failure

    def insist(self) -> None:
        """The user asks for a save, and so wants to hear of its failure, whatever they handled before."""
        self._reported_step = None

    def close(self) -> None:
        del self._collect
