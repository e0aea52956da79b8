"""What happens between steps: jobs first, then the checkpoint, then the end of the run if it has come."""

import contextlib
import logging
import threading
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from stepkeeper.coordinator import Coordinator, Preempted, StopReason
from stepkeeper.coordinator._latch import Latch
from stepkeeper.coordinator._log import log
from stepkeeper.coordinator._reasons import EARLY_END_STATUS
from stepkeeper.coordinator._team import RankError, Team
from stepkeeper.looper._caught import CaughtErrors
from stepkeeper.looper._job import SLOW_NS, Job, Period, UserJob
from stepkeeper.looper._meeting import Wish, merge
from stepkeeper.looper._pace import NEVER, Pace
from stepkeeper.looper._saver import Hold, Saver
from stepkeeper.looper._tick import Tick

CHECKPOINT = "checkpoint"
EPOCH_END = "epoch_end"  # the code below the batch loop
_AFTER_LOOP = "after the loop"  # the code that follows a `break` out of the outermost loop

STEP_END = "the end of a step"
EPOCH_BOUNDARY = "the end of an epoch"

_HALF_A_STEP = "an error has cut a step or a job short, and the state may be half updated"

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
        milestones: int | None = None,
    ) -> None:
        self._pace, self._coord, self._team, self._saver = pace, coord, team, saver
        self._own_randomness = own_randomness
        self.is_alone = team.size == 1
        self.jobs: dict[str, UserJob] = {}
        self._checkpoint = saver and Job(CHECKPOINT, save_every, pace, coord, saver.is_busy, milestones)
        self.hold = Hold(saver) if saver else None
        self._hold_tick = Tick(coord.stats.series(f"{CHECKPOINT}/hold"), None, coord._is_clean)
        self.epoch_end = Tick(coord.stats.series(EPOCH_END), None, coord._is_clean)
        self._loop_left_at: int | None = None
        self._after_loop_ns: int | None = None
        self._alarm = Latch()
        self.errors = CaughtErrors(pace, coord)
        self.is_below_break = False  # the pass of this epoch was left by `break`, and a snapshot says so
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
        self.is_below_break = memo.get("below_break", False)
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

    def on_alarm(self) -> None:
        """Some rank is about to be ended. Called from any thread."""
        self._alarm.set()
        if self.hold:
            self.hold.on_alarm()

    def finish(self) -> None:
        # From the training thread it is immediate, so every rank must call it. From another it is a request.
        self.must_finish |= threading.current_thread() is self._thread
        self.finish_requested = True
        self._pace.alert()

    def cross(self, place: str, *, meet: bool = False, final: bool = False, run_owed: bool = True) -> bool:
        """Do what is due, and return whether the loops must end. With `final`, return only once saved."""
        pace = self._pace
        pace.alarm_ns = NEVER  # before anything is read, so that an alert from now on is not lost
        if self.raised is not None:
            self._note_caught(self.raised)
            meet = True
        if self._loop_left_at is not None:
            self._after_loop_ns, self._loop_left_at = monotonic_ns() - self._loop_left_at, None
        if not final:
            self.errors.refuse_if_stopped()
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
        self._hold_through(EPOCH_END, "the end of the batches")

    def hold_after_break(self, is_outermost: bool) -> None:
        """Take a snapshot if the code after a `break` may be slow. What is due waits for a boundary."""
        self.is_below_break = False
        if not self.hold or self.errors.is_torn or self.raised is not None:
            return
        for job in self._all_jobs():
            job.count(self._pace)
        self._meet("a break")
        self.is_below_break = not is_outermost
        self._hold_through(_AFTER_LOOP if is_outermost else EPOCH_END, "a break")
        self.is_below_break = False
        self._loop_left_at = monotonic_ns() if is_outermost else None
        self._pace.alert()

    def save_before_raising(self) -> None:
        """Save where the loader has raised, if it has on all ranks: any other rank is in its next step."""
        is_new = self._saved != self._mark() or (self._saver and self._saver.last_write_failed)
        if self._saver and is_new and not self.errors.is_torn and self.stopped_at is None:
            with self._pace.waiting():
                is_everywhere = self._team.all_reach(f"loader/{self._pace.boundaries}")
            if is_everywhere:
                self._save()

    def _hold_through(self, work: str, place: str) -> None:
        if self.stopped_at is None and work in (*self._agreed.slow, *self._agreed.untimed):
            self._open_hold(place)

    def _note_caught(self, raised: BaseException) -> None:
        """The program has gone on, so it has caught what a boundary raised. A signal is raised again."""
        self.raised = None
        if self.errors.note_caught(raised):
            self.reason = self.stopped_at = None

    @property
    def _is_hurried(self) -> bool:
        if self._agreed.failed or self.errors.has_stopped_the_run:
            return True
        return self.reason is not None and self.reason.kind != "requested"

    def _all_jobs(self) -> list[Job]:
        return [*self.jobs.values(), self._checkpoint] if self._checkpoint else list(self.jobs.values())

    def _wants_meeting(self) -> bool:
        local, now = self._coord._stop.reason, monotonic_ns()
        return (
            (local is not None and (self.reason is None or local.severity > self.reason.severity))
            or self.save_requested
            or self.finish_requested
            or bool(self._saver and self._saver.failure is not None)
            or any(job.is_due_by_time(now) for job in self._all_jobs())
            or bool(self._saver and self._saver.best_candidate() is not None)
        )

    def _rearm(self) -> None:
        pace, jobs = self._pace, self._all_jobs()
        pace.due_step = min([pace.step + _MAX_STRIDE, *(each.due for job in jobs for each in job.by_steps)])
        alarm = min([NEVER, *(job.timer.due for job in jobs if job.timer and not job.late)])
        # An alert that lands inside this line is overwritten, so look once more after it.
        pace.alarm_ns = alarm
        if self._team.meeting_ahead() or any(job.count(pace) for job in jobs) or self._wants_meeting():
            pace.alert()

    def _settle(self, place: str, final: bool, run_owed: bool) -> None:
        self._meet(place, prompt=self._follows_best_in_step(place))
        # After a stop in mid-epoch the code below the batch loop runs, and will again: save none of it.
        if self.stopped_at != self._pace.boundaries:
            if run_owed and not (final and self._agreed.torn):
                self._run_jobs(place)
            ending = self._is_hurried or (self.reason is not None and self.stopped_at is None)
            self._save_if_due(place, final or ending)
            if ending:
                self.stopped_at = self._pace.boundaries
        if final or self.stopped_at == self._pace.boundaries:
            self._complete(place)

    def _wish(self, place: str) -> Wish:
        now, reason, jobs = monotonic_ns(), self._coord._stop.reason, self._all_jobs()
        times = {job.name: job.tick.last_ns for job in self.jobs.values()}
        times |= {EPOCH_END: self.epoch_end.last_ns, _AFTER_LOOP: self._after_loop_ns}
        return Wish(
            place=f"{place} (step {self._pace.step}, epoch {self._pace.epoch})",
            jobs=self._job_list.strip(),
            reason=[reason.kind, reason.detail, reason.signum] if reason else None,
            save=self.save_requested,
            finish=self.finish_requested,
            rescued=False,
            unsaved=bool(self._saver and self._saver.last_write_failed),
            failed=bool(self._saver and self._saver.failure is not None),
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
        # After an error, the snapshot from before it is the last whole state that there is.
        wish = self._wish(place)._replace(rescued=rescued or (held is not None and self.errors.is_torn))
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
            wish.busy.append(CHECKPOINT)
            agreed.busy.append(CHECKPOINT)
        self.finished |= agreed.finish
        if self._saver:
            self._note_reasons_to_save(self._saver, agreed)
        for job in self._all_jobs():
            job.late |= job.name in agreed.late
            job.put_off, job.was_busy = job.name in agreed.busy, job.name in wish.busy
        if agreed.reason:
            self._adopt(StopReason(*agreed.reason))

    def _note_reasons_to_save(self, saver: Saver, agreed: Wish) -> None:
        if agreed.save:
            self._must_save = True
            saver.insist()
        if agreed.best is not None and agreed.torn:
            saver.drop_best()
            log(logging.WARNING, f"step {self._pace.step:,} is not kept as the best: {_HALF_A_STEP}")
        elif agreed.best is not None:
            self._must_save = True
            saver.accept_best(agreed.best)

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
                    job.run(self._pace.step)
            except BaseException as error:
                self.errors.note_failure(f"job {job.name!r}", error)
                raise
            self._saved, unheard = None, not held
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
            if job.put_off and may_save and not (is_overdue or self._is_hurried):
                self._must_save = self._saved != self._mark() or self._must_save  # it may never end
                self._save_if_due(place, ending=False)
            is_overdue = True

    def _open_hold(self, place: str) -> bool:
        if not (self.hold and self._saver) or self._agreed.torn:
            return False
        if not self._writer_is_free(place, to_save=False):
            return False
        with self._hold_tick:
            snapshot = self._saver.snapshot(self._memo())
            self._hold_tick.nbytes = snapshot.nbytes
        self.hold.open(snapshot)
        return True

    def _writer_is_free(self, place: str, to_save: bool) -> bool:
        """Wait for the write under way on every rank. Training does not wait for a failing disk."""
        job = self._checkpoint
        if job and self._saver and job.put_off:
            with job.waits:
                self._saver.wait_while_healthy(to_save)
            wish = self._wish(place)
            job.put_off, job.was_busy = CHECKPOINT in self._agree(wish).busy, CHECKPOINT in wish.busy
        return not (job and job.put_off)

    def _mark(self) -> object:
        return self._pace.step, self._pace.epoch, self.finished

    def _memo(self) -> dict[str, Any]:
        now = monotonic_ns()
        return {
            "finished": self.finished,
            "below_break": self.is_below_break,
            "owed": [job.name for job in self.jobs.values() if job.owed],
            "timers": {job.name: max(job.timer.due - now, 0) for job in self.jobs.values() if job.timer},
        }

    def _save_if_due(self, place: str, ending: bool) -> None:
        job, saver = self._checkpoint, self._saver
        if not (job and saver and (self._must_save or ending or self._is_ready(job, place))):
            return
        if ending:
            saver.begin_last_save(self.reason)
        if self._agreed.torn:
            return  # it stays due, for the end of the next whole step
        job.begin()
        if not (self._must_save or self._agreed.unsaved or self._saved != self._mark()):
            job.pass_over()
        elif ending or saver.is_irreplaceable() or self._writer_is_free(place, to_save=True):
            self._save()
        else:
            job.late = True  # until the write under way has ended

    def _save(self) -> None:
        assert self._checkpoint
        assert self._saver
        with self._checkpoint.tick:
            snapshot = self._saver.snapshot(self._memo())
            self._checkpoint.tick.nbytes = snapshot.nbytes
            self._saver.write(snapshot)
        self._saved, self._must_save, self._checkpoint.put_off = self._mark(), False, True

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
