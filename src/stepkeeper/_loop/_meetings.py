"""Settling among the ranks whatever the counts do not fix. A single process meets itself."""

from time import monotonic_ns

from ._context import RunContext
from ._exits import Breaks
from ._job import Job
from ._jobs import EPOCH_END, Jobs
from ._proposal import IN_TRAINING, Place, RankProposal, merge
from ._shutdown import Shutdown, ends_in_failure

AFTER_LOOP = "after the loop"  # the name in proposals of the code after a `break` out of the outermost loop

# Work that took this long last time may outlast a grace period next time.
SLOW_NS = 10**9


class Meetings:
    def __init__(self, context: RunContext, jobs: Jobs, shutdown: Shutdown, breaks: Breaks) -> None:
        self._context, self._jobs, self._shutdown, self._breaks = context, jobs, shutdown, breaks
        self._saver = jobs.checkpoint.saver if jobs.checkpoint else None
        self._held = jobs.checkpoint.held if jobs.checkpoint else None
        self.agreed = RankProposal()  # at the last meeting
        self._has_met = False

    def is_certain(self, place: Place) -> bool:
        """Whether every rank knows, without asking the others, that they meet here."""
        is_routine = place in IN_TRAINING or place is Place.RESUME
        if not is_routine or not self._has_met or (self._held and self._held.is_open):
            return True
        if self._context.must_finish and not self._shutdown.finished:
            return True
        return self.follows_best_value(place) or (place is Place.EPOCH_END and not self._context.is_alone)

    def is_wanted(self) -> bool:
        """Whether this rank knows of something that the ranks must agree on."""
        saver, now = self._saver, monotonic_ns()
        if self._shutdown.has_graver_reason or self._context.requests:
            return True
        if any(job.is_due_by_time(now) for job in self._jobs):
            return True
        return saver is not None and (saver.failure is not None or saver.best.candidate() is not None)

    def follows_best_value(self, place: Place) -> bool:
        """A value that a step logs is of these very weights, so it cannot wait for a meeting to be called."""
        was_logged = self._saver is not None and self._saver.best.was_logged_in_training
        return was_logged and place is Place.STEP_END and not self._context.is_alone

    def meet(self, place: Place, prompt: bool = False) -> None:
        """Agree, and have every part take up the result. With `prompt`, a late rank is an error."""
        if self._held and self._held.is_open and not self._context.is_alone:
            # The snapshot is held until all are back: a rank that is still at work needs our part too.
            self._agree(self._propose(place.value))
        unwritten, is_rescued = self._held.close() if self._held else (None, False)
        if unwritten is not None and self._is_last_whole_state():
            is_rescued = True
        own = self._propose(place.value)._replace(rescued=is_rescued)
        # Clear only the requests that this proposal includes; a later one waits for the next meeting.
        self._context.requests.difference_update(own.requests)
        self.agreed, self._has_met = self._agree(own, prompt), True
        for job in self._jobs:
            job.note_meeting(self.agreed, own)
        if self._jobs.checkpoint:
            self._jobs.checkpoint.act_on(self.agreed, unwritten)
        self._shutdown.adopt(self.agreed)

    def ask_if_busy(self, job: Job, place: Place) -> None:
        """Agree on whether `job` is busy on any rank, and take up nothing else."""
        own = self._propose(place.value)
        job.note_busy(self._agree(own), own)

    def compare_jobs(self, added: Job) -> None:
        """Before training starts, the first boundary compares them. Later, no boundary is sure to."""
        if self._has_met and not self._context.is_alone:
            self._agree(self._propose(f"run.every({added.name})"), prompt=True)

    def compare_places(self, place: str) -> None:
        """Raise unless every rank has come here."""
        self._agree(self._propose(place))

    def all_reach(self, point: str) -> bool:
        """Whether every rank comes to `point` within seconds, where only some may."""
        with self._context.counters.waiting():
            return self._context.team.all_reach(f"{point}/{self._context.counters.boundaries}")

    def _is_last_whole_state(self) -> bool:
        """Whether no whole state will follow the held snapshot: an error has come, or the run ends first."""
        if self._shutdown.errors.is_torn:
            return True
        return self._breaks.is_after_last_loop and ends_in_failure(self._context.stop.reason)

    def _propose(self, place: str) -> RankProposal:
        counters, reason = self._context.counters, self._context.stop.reason
        now, jobs, saver = monotonic_ns(), self._jobs, self._saver
        times = {job.name: job.tick.last_ns for job in jobs.users.values()}
        times |= {EPOCH_END: jobs.epoch_end.last_ns, AFTER_LOOP: self._breaks.after_loop_ns}
        return RankProposal(
            place=f"{place} (step {counters.step}, epoch {counters.epoch})",
            jobs=" ".join([job.signature for job in jobs.users.values()]),
            reason=[reason.kind, reason.detail, reason.signum] if reason else None,
            requests=list(self._context.requests),
            unsaved=saver is not None and saver.last_write_failed,
            failed=saver is not None and saver.failure is not None,
            torn=self._shutdown.errors.is_torn,
            best=saver.best.candidate() if saver else None,
            late=[job.name for job in jobs if job.is_due_by_time(now)],
            busy=[job.name for job in jobs if job.is_busy()],
            slow=[name for name, last in times.items() if last is not None and last >= SLOW_NS],
            untimed=[name for name, last in times.items() if last is None],
        )

    def _agree(self, own: RankProposal, prompt: bool = False) -> RankProposal:
        if self._context.is_alone:
            return own
        with self._context.counters.waiting():
            # A step that an error has cut short is taken off the count, and not by all ranks at once.
            return RankProposal(*self._context.team.meet(own, merge, prompt, checks_steps=not own.torn))
