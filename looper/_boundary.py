"""What happens between steps: jobs first, then the checkpoint, then the end of the run if it has come."""

import contextlib
import threading
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from stepkeeper.coordinator import Coordinator, Preempted, StopReason
from stepkeeper.coordinator._reasons import EARLY_END_STATUS
from stepkeeper.coordinator._team import RankError, Team
from stepkeeper.looper._job import SLOW_NS, Job, Period, UserJob
from stepkeeper.looper._meeting import Wish, merge
from stepkeeper.looper._pace import NEVER, Pace
from stepkeeper.looper._saver import Hold, Saver
from stepkeeper.looper._tick import Tick

CHECKPOINT = "checkpoint"
EPOCH_END = "epoch_end"  # the code below the batch loop

STEP_END = "the end of a step"
EPOCH_BOUNDARY = "the end of an epoch"

# The driver comes by at least once in this many steps, to fold its records.
_MAX_STRIDE = 2000


class Boundary:
    """Runs on the training thread. Other threads only set a request here and alert the pace.

    Whatever is not fixed by the step and epoch counts is settled in a meeting of all ranks, so that they
    take the same path through this class. A single process meets itself.
    """

    def __init__(
        self,
        pace: Pace,
        coord: Coordinator,
        team: Team,
        saver: Saver | None,
        save_every: Period,
        own_randomness: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self._pace, self._coord, self._team, self._saver = pace, coord, team, saver
        self._own_randomness = own_randomness
        self.is_alone = team.size == 1
        self.jobs: dict[str, UserJob] = {}
        self._checkpoint = Job(CHECKPOINT, save_every, pace, coord, saver.is_busy) if saver else None
        self.hold = Hold(saver) if saver else None
        self._hold_tick = Tick(coord.stats.series(f"{CHECKPOINT}/hold"), None, coord._is_clean)
        self.epoch_end = Tick(coord.stats.series(EPOCH_END), None, coord._is_clean)
        self.save_requested = self.finish_requested = self.finished = False
        self.must_finish = False
        self._thread = threading.current_thread()
        self.reason: StopReason | None = None  # the agreed one
        self.raised: BaseException | None = None
        self.stopped_at: int | None = None  # the boundary at which a stop was saved
        self._resumed: dict[str, Any] = {"owed": [], "timers": {}}
        self._saved: object = self._mark()
        self._must_save = self._has_met = False
        self._job_list = ""

    def resume(self, memo: dict[str, Any]) -> None:
        self.finished, self._resumed = memo["finished"], memo
        self._saved = self._mark()

    def add(self, job: UserJob, rank: int | None) -> None:
        self.jobs[job.name] = job
        if job.name in self._resumed["owed"]:
            job.owed = True
        # Or a job with a long period would never fire in a run that is preempted often.
        if job.timer and job.name in self._resumed["timers"]:
            job.timer.due = monotonic_ns() + min(self._resumed["timers"][job.name], job.timer.interval)
        period = job.period
        self._job_list += f"{job.name}({period.steps}, {period.nanoseconds}, {period.epochs}, {rank}) "
        self._pace.alert()
        # Before training starts, the first boundary compares the jobs. Later, no boundary is sure to.
        if self._has_met and not self.is_alone:
            self._agree(self._wish(f"run.every({job.name})"), prompt=True)

    def close(self) -> None:
        self.raised = None  # its traceback holds the user's frames
        for job in self.jobs.values():
            job.close()

    def request_save(self) -> None:
        self.save_requested = True
        self._pace.alert()

    def finish(self) -> None:
        # From the training thread it is immediate, so every rank must call it. From another it is a request.
        self.must_finish |= threading.current_thread() is self._thread
        self.finish_requested = True
        self._pace.alert()

    def cross(self, place: str, *, meet: bool = False, final: bool = False, run_owed: bool = True) -> bool:
        """Do what is due, and return whether the loops must end. With `final`, return only once saved."""
        pace = self._pace
        pace.alarm_ns = NEVER  # before anything is read, so that an alert from now on is not lost
        meet |= self._team.meeting_due(pace.boundaries) or final or bool(self.hold and self.hold.is_open)
        meet |= not self._has_met or (self.must_finish and not self.finished)
        meet |= self._follows_best_in_step(place) or (place == EPOCH_BOUNDARY and not self.is_alone)
        owed = [job.count(pace) for job in self._all_jobs()]
        if meet or any(owed) or (self._wants_meeting() and self._team.call_meeting()):
            self._settle(place, final, run_owed)
        self._rearm()
        return self.finished or self.reason is not None

    def hold_through_epoch_end(self) -> None:
        """Meet at the end of a pass, and take a snapshot if the code below it may be slow."""
        self.cross("the end of the batches", meet=True)
        if self.stopped_at is None and EPOCH_END in (*self._agreed.slow, *self._agreed.untimed):
            self._open_hold()

    def _all_jobs(self) -> list[Job]:
        return [*self.jobs.values(), self._checkpoint] if self._checkpoint else list(self.jobs.values())

    def _wants_meeting(self) -> bool:
        local, now = self._coord._stop.reason, monotonic_ns()
        return (
            (local is not None and (self.reason is None or local.severity > self.reason.severity))
            or self.save_requested
            or self.finish_requested
            or any(job.is_due_by_time(now) for job in self._all_jobs())
            or bool(self._saver and self._saver.best_candidate() is not None)
        )

    def _rearm(self) -> None:
        pace, jobs = self._pace, self._all_jobs()
        pace.due_step = min([pace.step + _MAX_STRIDE, *(job.by_steps.due for job in jobs if job.by_steps)])
        alarm = min([NEVER, *(job.timer.due for job in jobs if job.timer and not job.late)])
        # An alert that lands inside this line is overwritten, so look once more after it.
        pace.alarm_ns = alarm
        if self._team.meeting_ahead() or any(job.count(pace) for job in jobs) or self._wants_meeting():
            pace.alert()

    def _settle(self, place: str, final: bool, run_owed: bool) -> None:
        self._meet(place, prompt=self._follows_best_in_step(place))
        # After a stop in mid-epoch the code below the batch loop runs, and will again: save none of it.
        if self.stopped_at != self._pace.boundaries:
            if run_owed:
                self._run_jobs(place)
            ending = self.reason is not None and (self.stopped_at is None or self.reason.kind != "requested")
            self._save_if_due(place, final or ending)
            if ending:
                self.stopped_at = self._pace.boundaries
        if final or (self.reason and self.stopped_at == self._pace.boundaries):
            self._complete(place)

    def _wish(self, place: str) -> Wish:
        now, reason, jobs = monotonic_ns(), self._coord._stop.reason, self._all_jobs()
        times = {job.name: job.tick.last_ns for job in self.jobs.values()}
        times[EPOCH_END] = self.epoch_end.last_ns
        return Wish(
            place=f"{place} (step {self._pace.step}, epoch {self._pace.epoch})",
            jobs=self._job_list.strip(),
            reason=[reason.kind, reason.detail, reason.signum] if reason else None,
            save=self.save_requested,
            finish=self.finish_requested,
            rescued=False,
            unsaved=bool(self._saver and self._saver.last_write_failed),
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

    def _agree(self, wish: Wish, prompt: bool = False) -> Wish:
        if self.is_alone:
            return wish
        with self._pace.waiting():
            return Wish(*self._team.agree("meet", lambda: wish, merge, prompt=prompt))

    def _meet(self, place: str, prompt: bool = False) -> None:
        if self.hold and self.hold.is_open and not self.is_alone:
            # Held until all are back: a rank that is still at work needs our part too.
            self._agree(self._wish(place))
        held, rescued = self.hold.close() if self.hold else (None, False)
        wish = self._wish(place)._replace(rescued=rescued)
        # Only those that we carry: one made since must wait for the next meeting.
        self.save_requested &= not wish.save
        self.finish_requested &= not wish.finish
        self._agreed = agreed = self._agree(wish, prompt)
        if self._saver:
            self._saver.best_was_logged = False
        self._has_met = True
        if agreed.rescued and self._saver:
            self._saved = None
            if held is not None:
                self._saver.write(held)  # the other ranks' writers are waiting for this part
        self.finished |= agreed.finish
        self._must_save |= agreed.save or agreed.best is not None
        if agreed.best is not None and self._saver:
            self._saver.accept_best(agreed.best)
        for job in self._all_jobs():
            job.late |= job.name in agreed.late
            job.put_off, job.was_busy = job.name in agreed.busy, job.name in wish.busy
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
            slow = job.name in self._agreed.slow
            hurried = self.reason is not None and self.reason.kind != "requested"
            if not self._is_ready(job, place):
                continue
            if slow and hurried and self._saver:
                break  # it stays owed in the checkpoint, with those after it, and they run on the resume
            held = (slow or job.name in self._agreed.untimed) and self._open_hold()
            with self._own_randomness() if job.timer else contextlib.nullcontext():
                job.run(self._pace.step)
            self._saved, unheard = None, not held
            if held:
                self._meet(place)
        if unheard:
            self._meet(place)  # a job may have logged a best value, or asked for something

    def _open_hold(self) -> bool:
        if not (self.hold and self._saver):
            return False
        with self._hold_tick:
            snapshot = self._saver.snapshot(self._memo())
            self._hold_tick.nbytes = snapshot.nbytes
        self.hold.open(snapshot)
        return True

    def _mark(self) -> object:
        return self._pace.step, self._pace.epoch, self.finished

    def _memo(self) -> dict[str, Any]:
        now = monotonic_ns()
        return {
            "finished": self.finished,
            "owed": [job.name for job in self.jobs.values() if job.owed],
            "timers": {job.name: max(job.timer.due - now, 0) for job in self.jobs.values() if job.timer},
        }

    def _save_if_due(self, place: str, ending: bool) -> None:
        must, self._must_save = self._must_save, False
        job = self._checkpoint
        if not (job and self._saver and (must or ending or self._is_ready(job, place))):
            return
        job.begin()
        if must or self._agreed.unsaved or self._saved != self._mark():
            with job.tick:
                snapshot = self._saver.snapshot(self._memo())
                job.tick.nbytes = snapshot.nbytes
                self._saver.write(snapshot)
            self._saved = self._mark()
        else:
            job.pass_over()

    def _complete(self, place: str) -> None:
        """Wait until all is durable and done, then raise what the reason calls for."""
        if self._saver:
            self._saver.wait()
        if self.reason is None or self.reason.kind == "requested":
            for job in self.jobs.values():
                job.wait()
        self._meet(place)
        self.raised = self._exception()
        if self.raised is not None:
            raise self.raised

    def _exception(self) -> BaseException | None:
        if self.reason is None or self.reason.kind == "requested":
            return None
        if status := EARLY_END_STATUS.get(self.reason.kind):
            return Preempted(status, self.reason.detail)
        return self._coord._stop.claim_error() if self.reason.kind == "error" else self.reason.interruption()
