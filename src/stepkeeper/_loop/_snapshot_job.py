"""Snapshots between checkpoints. They stay in memory, and the newest is written if the run crashes."""

from time import monotonic_ns

from stepkeeper._base import describe, log
from stepkeeper.checkpoint import BufferNotReadyError, Rescuer, Snapshot
from stepkeeper.looper import Schedule

from ._context import RunContext
from ._job import Job, Period
from ._saver import SNAPSHOT, JobsState, Saver
from ._snapshot_interval import SnapshotInterval


class SnapshotJob(Job):
    """Only rank 0, which knows the run's history, has the timer. The others hear of it at a meeting."""

    def __init__(
        self, saver: Saver, rescuer: Rescuer, interval: SnapshotInterval, context: RunContext
    ) -> None:
        super().__init__(SNAPSHOT, Period(None, None), context)
        self._saver, self._rescuer, self.interval = saver, rescuer, interval
        self._has_timer = context.leads
        self._has_failed = self._has_tried_again = False
        self._began_ns = monotonic_ns()
        self._set_timer()

    def is_busy(self) -> bool:
        return self._saver.is_busy()

    def take(self, jobs: JobsState) -> None:
        """The program has not asked for it, so whatever goes wrong ends the snapshots and not the run."""
        snapshot = None
        try:
            with self.tick:
                try:
                    snapshot = self._saver.snapshot(jobs, is_optional=True)
                    self.tick.nbytes = snapshot.nbytes
                except BufferNotReadyError as not_ready:
                    self._rescuer.prepare(not_ready.nbytes)
        except Exception as error:
            why = str(error) if isinstance(error, MemoryError) and str(error) else describe(error)
            if not self._has_failed:
                log.warning(f"snapshots stop, so a crash loses the steps since the last checkpoint: {why}")
            self._has_failed = True
        self.keep(snapshot)

    def keep(self, snapshot: Snapshot | None) -> None:
        """Have `snapshot` written if the run crashes. It may be a held one, which serves as well."""
        self.put_back()
        kept = self._rescuer.keep(snapshot, self._saver.stall_secs, self._note_cost)
        kept.call_when_set(self._counters.alert)  # for the new timer, and a save that was put off

    def put_back(self) -> None:
        """The state is as safe as a snapshot would make it, so the interval begins anew."""
        self.late = False
        self._set_timer()

    def _note_cost(self, secs: float | None) -> None:
        """On the writer's thread."""
        if secs is not None:
            self.interval.note_cost(secs)
        elif self._has_failed or self._has_tried_again:
            self._has_timer = False
        elif self._has_timer:  # some rank may only have been setting its buffer up
            self._has_tried_again, self.timer = True, Schedule(1, monotonic_ns())
            return
        self._set_timer()

    def _set_timer(self) -> None:
        now = monotonic_ns()
        secs = self.interval.secs((now - self._began_ns) / 1e9)
        self.timer = Schedule.every(secs, now) if self._has_timer else None
