"""All the work of a run that is done between steps."""

from collections.abc import Iterator
from time import monotonic_ns

from ._checkpoint_job import CheckpointJob
from ._context import NEVER, RunContext
from ._job import Job, UserJob
from ._saver import JobsState

EPOCH_END = "epoch_end"  # the name of the code below the batch loop, in records and proposals

# The driver comes by at least once in this many steps, to fold its records.
_MAX_STRIDE = 2000


class Jobs:
    """Iterating gives the user's jobs in their order, and then the checkpoint's and the snapshot's."""

    def __init__(self, context: RunContext, checkpoint: CheckpointJob | None, resumed: JobsState) -> None:
        self._counters, self._resumed = context.counters, resumed
        self.checkpoint = checkpoint
        self.snapshots = checkpoint.snapshots if checkpoint else None
        self.users: dict[str, UserJob] = {}
        self.epoch_end = context.tick(EPOCH_END)

    def __iter__(self) -> Iterator[Job]:
        return filter(None, [*self.users.values(), self.checkpoint, self.snapshots])

    def add(self, job: UserJob) -> None:
        self.users[job.name] = job
        if job.name in self._resumed["owed"]:
            job.owe()
        # Timers go on from the checkpoint, or one with a long period would never fire in a preempted run.
        if job.timer and job.name in self._resumed["timers"]:
            job.timer.bring_forward(monotonic_ns() + self._resumed["timers"][job.name])
        self._counters.alert()

    def functions(self) -> list[object]:
        """Those of the user's jobs, with None for one that only another rank runs."""
        return [job.work for job in self.users.values()]

    def count(self) -> bool:
        """Let every job look at the counts, and return whether all ranks know that one is to run."""
        are_due = [job.count() for job in self]
        return any(are_due)

    def next_due(self) -> tuple[int, int]:
        """The step, and the time, by which the driver must come back."""
        steps = (schedule.due for job in self for schedule in job.by_steps)
        times = (timer.due for job in self if (timer := job.timer) and not job.late)
        return min([self._counters.step + _MAX_STRIDE, *steps]), min([NEVER, *times])

    def state(self, finished: bool, left_loop: str | None) -> JobsState:
        now, jobs = monotonic_ns(), self.users.values()
        return {
            "finished": finished,
            "break": left_loop,
            "owed": [job.name for job in jobs if job.owed],
            "thens": {job.name: job.then.step for job in jobs if job.then and job.is_busy()},
            "timers": {job.name: max(job.timer.due - now, 0) for job in jobs if job.timer},
            "snapshot_secs": self.snapshots.interval.cost_secs if self.snapshots else None,
        }
