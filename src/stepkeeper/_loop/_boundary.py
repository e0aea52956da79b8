"""What happens between steps: jobs first, then the checkpoint, then the end of the run if it has come."""

import contextlib
import threading
from collections.abc import Callable
from time import monotonic_ns

from stepkeeper._base._latch import Latch
from stepkeeper._loop._breaks import OUT_OF_PASS, Breaks
from stepkeeper._loop._caught import CaughtErrors
from stepkeeper._loop._checkpoint_job import CHECKPOINT, CheckpointJob, Memo
from stepkeeper._loop._counters import NEVER, StepCounters
from stepkeeper._loop._job import SLOW_NS, Job, UserJob
from stepkeeper._loop._proposal import RankProposal, merge
from stepkeeper._ranks._team import RankError, Team
from stepkeeper.coordinator import Coordinator, Preempted, StopReason
from stepkeeper.coordinator._reasons import EARLY_END_STATUS
from stepkeeper.looper._tick import Tick

EPOCH_END = "epoch_end"  # the code below the batch loop
_AFTER_LOOP = "after the loop"  # the code that follows a `break` out of the outermost loop

STEP_END = "the end of a step"
EPOCH_BOUNDARY = "the end of an epoch"

# The driver comes by at least once in this many steps, to fold its records.
_MAX_STRIDE = 2000


class Boundary:
    """Runs on the training thread. Other threads only set a request here and alert the counters.

    Whatever is not fixed by the step and epoch counts is settled in a meeting of all ranks, so that they
    take the same path through this class. A single process meets itself.
    """

    def __init__(
        self,
        counters: StepCounters,
        coord: Coordinator,
        team: Team,
        saves: CheckpointJob | None,
        own_randomness: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self._counters, self._coord, self._team, self._saves = counters, coord, team, saves
        self._saver = saves.saver if saves else None
        self.hold = saves.hold if saves else None
        self._own_randomness = own_randomness
        self.is_alone = team.size == 1
        self.jobs: dict[str, UserJob] = {}
        self.epoch_end = Tick(coord.stats.series(EPOCH_END), None, coord._is_clean)
        self._alarm = Latch()
        self.errors = CaughtErrors(counters, coord)
        self.breaks = Breaks(speaks=team.rank == 0)
        self.told_to_stop = False  # `run.should_stop()` has said yes
        self.save_requested = self.finish_requested = self.finished = False
        self.must_finish = False
        self._thread = threading.current_thread()
        self.reason: StopReason | None = None  # the agreed one
        self.raised: BaseException | None = None
        self.stopped_at: int | None = None  # the boundary at which a stop was saved
        self._resumed: Memo = {"owed": [], "timers": {}}
        self._has_met = False
        self._job_list = ""

    def resume(self, memo: Memo) -> None:
        self.finished, self._resumed = memo["finished"], memo
        self.breaks.left_loop = memo.get("break")
        if self._saves:
            self._saves.note_saved(self.finished)

    def add(self, job: UserJob, rank: int | None) -> None:
        self.jobs[job.name] = job
        if job.name in self._resumed["owed"]:
            job.owed = True
        # Or a job with a long period would never fire in a run that is preempted often.
        if job.timer and job.name in self._resumed["timers"]:
            job.timer.due = monotonic_ns() + min(self._resumed["timers"][job.name], job.timer.interval)
        period = job.period
        self._job_list += f"{job.name}({period.steps}, {period.nanoseconds}, {period.epochs}, {rank}) "
        self._counters.alert()
        # Before training starts, the first boundary compares the jobs. Later, no boundary is sure to.
        if self._has_met and not self.is_alone:
            self._agree(self._wish(f"run.every({job.name})"), prompt=True)

    def close(self) -> None:
        self.raised = None  # its traceback holds the user's frames
        for job in self.jobs.values():
            job.close()

    def request_save(self) -> None:
        self.save_requested = True
        self._counters.alert()

    def on_alarm(self) -> None:
        """Some rank is about to be ended. Called from any thread."""
        self._alarm.set()
        if self.hold:
            self.hold.on_alarm()

    def finish(self) -> None:
        # From the training thread it is immediate, so every rank must call it. From another it is a request.
        self.must_finish |= threading.current_thread() is self._thread
        self.finish_requested = True
        self._counters.alert()

    def cross(self, place: str, *, meet: bool = False, final: bool = False, run_owed: bool = True) -> bool:
        """Do what is due, and return whether the loops must end. With `final`, return only once saved."""
        counters = self._counters
        counters.alarm_ns = NEVER  # before anything is read, so that an alert from now on is not lost
        self.note_going_on(is_leaving=final)
        meet |= self._team.meeting_due(counters.boundaries) or final or bool(self.hold and self.hold.is_open)
        meet |= not self._has_met or (self.must_finish and not self.finished)
        meet |= self._follows_best_in_step(place) or (place == EPOCH_BOUNDARY and not self.is_alone)
        owed = [job.count(counters) for job in self._all_jobs()]
        if meet or any(owed) or (self._wants_meeting() and self._team.call_meeting()):
            self._settle(place, final, run_owed)
        self._rearm()
        return self.finished or self.reason is not None

    def hold_through_epoch_end(self) -> None:
        """Meet at the end of a pass, and take a snapshot if the code below it may be slow."""
        self.cross("the end of the batches", meet=True)
        self._hold_through(EPOCH_END, "the end of the batches")

    def note_going_on(self, is_leaving: bool = False) -> None:
        """The program is back, so it has caught what a boundary raised, if any. A signal is raised again."""
        raised, self.raised = self.raised, None
        if raised is not None and self.errors.note_caught(raised):
            self.reason = self.stopped_at = None
        if not is_leaving:
            self.breaks.note_loop_running()
            self.errors.refuse_if_stopped()

    def hold_after_break(self, loop: str) -> None:
        """Take a snapshot if the code after a `break` may be slow. What is due waits for a boundary."""
        breaks, is_outermost = self.breaks, loop != OUT_OF_PASS
        if not self.hold or self.errors.is_torn or self.raised is not None or not breaks.may_all_see_one:
            return
        breaks.note_seen(by_all := self._all_reach("break"))
        if not by_all:
            return
        for job in self._all_jobs():
            job.count(self._counters)
        self._meet("a break")
        # A program that breaks out because it is being stopped must go on from here when it is restarted.
        is_stopping = self.told_to_stop or (is_outermost and self.reason is not None)
        breaks.left_loop = None if is_stopping else loop
        try:
            self._hold_through(_AFTER_LOOP if is_outermost else EPOCH_END, "a break")
        finally:
            breaks.left_loop = None
        if is_outermost:
            breaks.note_last_loop_left()
        self._counters.alert()

    def resumes_after(self, loop: str) -> bool:
        """Whether the checkpoint is of a `break` out of `loop`. It says so once."""
        if self.breaks.left_loop and self._saves:
            self._saves.note_changed()  # so that the next save no longer says it
        return self.breaks.take(loop)

    def save_before_raising(self) -> None:
        """Save where the loader has raised, if it has on all ranks: any other rank is in its next step."""
        saves = self._saves
        if not saves or not saves.has_news(self.finished) or self.errors.is_torn:
            return
        if self.stopped_at is None and self._all_reach("loader"):
            saves.save(self._memo())

    def _all_reach(self, point: str) -> bool:
        with self._counters.waiting():
            return self._team.all_reach(f"{point}/{self._counters.boundaries}")

    def _hold_through(self, work: str, place: str) -> None:
        if self.stopped_at is None and work in (*self._agreed.slow, *self._agreed.untimed):
            self._open_hold(place)

    @property
    def _is_hurried(self) -> bool:
        if self._agreed.failed or self.errors.has_stopped_the_run:
            return True
        return self.reason is not None and self.reason.kind != "requested"

    @property
    def _has_write_failure(self) -> bool:
        return self._saver is not None and self._saver.failure is not None

    def _all_jobs(self) -> list[Job]:
        return [*self.jobs.values(), self._saves.job] if self._saves else list(self.jobs.values())

    def _wants_meeting(self) -> bool:
        local, now = self._coord._stop.reason, monotonic_ns()
        return (
            (local is not None and (self.reason is None or local.severity > self.reason.severity))
            or self.save_requested
            or self.finish_requested
            or self._has_write_failure
            or any(job.is_due_by_time(now) for job in self._all_jobs())
            or bool(self._saver and self._saver.best_candidate() is not None)
        )

    def _rearm(self) -> None:
        counters, jobs = self._counters, self._all_jobs()
        counters.due_step = min(
            [counters.step + _MAX_STRIDE, *(each.due for job in jobs for each in job.by_steps)]
        )
        alarm = min([NEVER, *(job.timer.due for job in jobs if job.timer and not job.late)])
        # An alert that lands inside this line is overwritten, so look once more after it.
        counters.alarm_ns = alarm
        if self._team.meeting_ahead() or any(job.count(counters) for job in jobs) or self._wants_meeting():
            counters.alert()

    def _settle(self, place: str, final: bool, run_owed: bool) -> None:
        self._meet(place, prompt=self._follows_best_in_step(place))
        if self.breaks.is_after_last_loop and self._agreed.rescued and _ends_in_failure(self.reason):
            self.stopped_at = self._counters.boundaries  # the restart runs the code after the `break` again
            if self._saver:
                self._saver.begin_last_save(self.reason)
        # After a stop in mid-epoch the code below the batch loop runs, and will again: save none of it.
        if self.stopped_at != self._counters.boundaries:
            if run_owed and not (final and self._agreed.torn):
                self._run_jobs(place)
            ending = self._is_hurried or (self.reason is not None and self.stopped_at is None)
            self._save_if_due(place, final or ending)
            if ending:
                self.stopped_at = self._counters.boundaries
        if final or self.stopped_at == self._counters.boundaries:
            self._complete(place)

    def _wish(self, place: str) -> RankProposal:
        now, reason, jobs = monotonic_ns(), self._coord._stop.reason, self._all_jobs()
        times = {job.name: job.tick.last_ns for job in self.jobs.values()}
        times |= {EPOCH_END: self.epoch_end.last_ns, _AFTER_LOOP: self.breaks.after_loop_ns}
        return RankProposal(
            place=f"{place} (step {self._counters.step}, epoch {self._counters.epoch})",
            jobs=self._job_list.strip(),
            reason=[reason.kind, reason.detail, reason.signum] if reason else None,
            save=self.save_requested,
            finish=self.finish_requested,
            rescued=False,
            unsaved=bool(self._saver and self._saver.last_write_failed),
            failed=self._has_write_failure,
            torn=self.errors.is_torn,
            best=self._saver.best_candidate() if self._saver else None,
            late=[job.name for job in jobs if job.is_due_by_time(now)],
            busy=[job.name for job in jobs if job.is_busy()],
            slow=[name for name, last in times.items() if last is not None and last >= SLOW_NS],
            untimed=[name for name, last in times.items() if last is None],
        )

    def _follows_best_in_step(self, place: str) -> bool:
        """The value is of these very weights, so it cannot wait for a meeting that is called."""
        logged = self._saver is not None and self._saver.best_was_logged
        return logged and place == STEP_END and not self.is_alone

    def _agree(self, proposal: RankProposal, prompt: bool = False) -> RankProposal:
        if self.is_alone:
            return proposal
        with self._counters.waiting():
            return RankProposal(*self._team.agree("meet", lambda: proposal, merge, prompt=prompt))

    def _meet(self, place: str, prompt: bool = False) -> None:
        if self.hold and self.hold.is_open and not self.is_alone:
            # Held until all are back: a rank that is still at work needs our part too.
            self._agree(self._wish(place))
        held, rescued = self.hold.close() if self.hold else (None, False)
        # After an error, the snapshot from before it is the last whole state that there is.
        is_last = self.errors.is_torn or (
            self.breaks.is_after_last_loop and _ends_in_failure(self._coord._stop.reason)
        )
        proposal = self._wish(place)._replace(rescued=rescued or (held is not None and is_last))
        # Only those that we carry: one made since must wait for the next meeting.
        self.save_requested &= not proposal.save
        self.finish_requested &= not proposal.finish
        self._agreed = agreed = self._agree(proposal, prompt)
        self._has_met = True
        self.finished |= agreed.finish
        for job in self._all_jobs():
            job.late |= job.name in agreed.late
            job.put_off, job.was_busy = job.name in agreed.busy, job.name in proposal.busy
        if self._saves:
            self._saves.note_meeting(agreed, held)
        if agreed.reason:
            self._adopt(StopReason(*agreed.reason))

    def _adopt(self, reason: StopReason) -> None:
        self.reason = reason
        if reason.kind != "error":
            self._coord._stop.request(reason)
        elif not self._coord._stop.errors:
            self._coord._stop.fail(RankError(reason.detail))

    def _is_ready(self, job: Job, place: str) -> bool:
        # Elsewhere, as after the loop, the user may have put the state to other uses.
        return job.owed or (job.late and not job.put_off and place in (STEP_END, EPOCH_BOUNDARY))

    def _run_jobs(self, place: str) -> None:
        unheard = False
        for job in list(self.jobs.values()):
            if not self._is_ready(job, place):
                continue
            self._await_then(job, place, may_save=True)
            slow = job.name in self._agreed.slow
            if job.put_off or (slow and self._is_hurried and self._saver):
                break  # it stays owed in the checkpoint, with those after it, and they run on the resume
            held = (slow or job.name in self._agreed.untimed) and self._open_hold(place)
            try:
                with self._own_randomness() if job.timer else contextlib.nullcontext():
                    job.run(self._counters.step)
            except BaseException as error:
                self.errors.note_failure(f"job {job.name!r}", error)
                raise
            unheard = not held
            if self._saves:
                self._saves.note_changed()
            if held:
                self._meet(place)
        if unheard:
            self._meet(place)  # a job may have logged a best value, or asked for something

    def _await_then(self, job: UserJob, place: str, may_save: bool) -> None:
        """Until the job's last `then` has ended on every rank, or the run is to be ended."""
        is_overdue = False
        while job.put_off and not self._is_hurried:
            job.wait(self._alarm, is_named=is_overdue)
            self._meet(place)
            if self._saves and job.put_off and may_save and not (is_overdue or self._is_hurried):
                self._saves.job.owed = True  # the `then` may never end
                self._save_if_due(place, ending=False)
            is_overdue = True

    def _open_hold(self, place: str) -> bool:
        saves = self._saves
        if not saves or self._agreed.torn or not self._writer_is_free(saves, place, to_save=False):
            return False
        saves.hold_snapshot(self._memo())
        return True

    def _writer_is_free(self, saves: CheckpointJob, place: str, to_save: bool) -> bool:
        """Wait for the write under way on every rank. Training does not wait for a failing disk."""
        job = saves.job
        if job.put_off:
            with job.waits:
                saves.saver.wait_while_healthy(to_save)
            proposal = self._wish(place)
            job.put_off, job.was_busy = CHECKPOINT in self._agree(proposal).busy, CHECKPOINT in proposal.busy
        return not job.put_off

    def _memo(self) -> Memo:
        now = monotonic_ns()
        return {
            "finished": self.finished,
            "break": self.breaks.left_loop,
            "owed": [job.name for job in self.jobs.values() if job.owed],
            "timers": {job.name: max(job.timer.due - now, 0) for job in self.jobs.values() if job.timer},
        }

    def _save_if_due(self, place: str, ending: bool) -> None:
        saves = self._saves
        if not (saves and (saves.is_demanded or ending or self._is_ready(saves.job, place))):
            return
        if ending:
            saves.saver.begin_last_save(self.reason)
        if self._agreed.torn:
            return  # it stays due, for the end of the next whole step
        saves.job.begin()
        if not (saves.is_demanded or saves.has_news(self.finished)):
            saves.job.pass_over()
        elif ending or saves.saver.is_irreplaceable() or self._writer_is_free(saves, place, to_save=True):
            saves.save(self._memo())
        else:
            saves.job.late = True  # until the write under way has ended

    def _complete(self, place: str) -> None:
        """Wait until all is durable and done, then raise what the reason calls for."""
        if self._saver:
            self._saver.wait()
        self._meet(place)
        for job in self.jobs.values():
            self._await_then(job, place, may_save=False)
        failure = self._saver.end_last_save() if self._saver else None
        if failure is not None and self.reason is not None and self.reason.kind == "error":
            self._coord._stop.fail(failure)  # to be a note on the error that came first
            failure = None
        self.raised = self._exception() if failure is None else failure
        if self.raised is not None:
            self.errors.note_raising()
            raise self.raised

    def _exception(self) -> BaseException | None:
        if self.reason is None or self.reason.kind == "requested":
            return None
        if status := EARLY_END_STATUS.get(self.reason.kind):
            return Preempted(status, self.reason.detail)
        return self._coord._stop.claim_error() if self.reason.kind == "error" else self.reason.interruption()


def _ends_in_failure(reason: StopReason | None) -> bool:
    """A time limit or a request that comes when training has ended does not."""
    return reason is not None and reason.kind in ("signal", "error")
