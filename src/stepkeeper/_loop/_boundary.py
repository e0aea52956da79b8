"""What happens between two steps, on the training thread. In this order, each part only if it is due:

1. The ranks meet, and agree on stops, requests and timers (`Meetings`).
2. The user's jobs run. A snapshot is held through one that may be slow (`HeldSnapshot`).
3. The checkpoint's snapshot is taken and handed to the writer (`CheckpointJob`), or else one is taken to
   stay in memory (`SnapshotJob`).
4. A run that stops here waits for its background work, and raises (`Shutdown`).

Each decision rests on the counts or on a meeting, so all ranks take the same path.
"""

import contextlib

from stepkeeper._data import Streams

from ._checkpoint_job import CheckpointJob
from ._context import NEVER, RunContext
from ._exits import OUT_OF_PASS, Breaks
from ._job import UserJob
from ._jobs import EPOCH_END, Jobs
from ._meetings import AFTER_LOOP, Meetings
from ._proposal import FINAL, Place
from ._saver import JobsState
from ._shutdown import Phase, Shutdown, ends_in_failure


class Boundary:
    def __init__(
        self, context: RunContext, checkpoint: CheckpointJob | None, streams: Streams, saved: JobsState | None
    ) -> None:
        resumed = saved or JobsState(finished=False, owed=[], timers={})
        self._context, self._streams, self.checkpoint = context, streams, checkpoint
        self.jobs = Jobs(context, checkpoint, resumed)
        self.shutdown = Shutdown(context, resumed["finished"])
        self.breaks = Breaks(resumed.get("break"), speaks=context.leads)
        self._meetings = Meetings(context, self.jobs, self.shutdown, self.breaks)
        if checkpoint:
            checkpoint.note_saved(resumed["finished"])

    def add(self, job: UserJob) -> None:
        self.jobs.add(job)
        self._meetings.compare_jobs(job)

    @property
    def is_torn_anywhere(self) -> bool:
        """Whether the state may hold half a step on some rank, as of the last meeting."""
        return self._meetings.agreed.torn

    def must_meet(self) -> bool:
        """Whether the last step calls for a meeting, which a rank that sat it out must hear of."""
        return self._meetings.is_certain(Place.STEP_END)

    def compare_places(self, place: str) -> None:
        self._meetings.compare_places(place)

    def cross(self, place: Place, run_owed: bool = True, must_meet: bool = False) -> bool:
        """Do what is due, and return whether the loops must end.

        `run_owed` is False while a resume has yet to reach the place at which the jobs came due.
        """
        counters, team, meetings = self._context.counters, self._context.team, self._meetings
        counters.wake_ns = NEVER  # this comes before anything is read, so that no alert is lost
        self.note_going_on(is_leaving=place in FINAL)
        is_called, has_due_job = team.meeting_due(counters.boundaries), self.jobs.count()
        all_meet = must_meet or is_called or has_due_job or meetings.is_certain(place)
        if all_meet or (meetings.is_wanted() and team.call_meeting()):
            self._settle(place, run_owed)
        counters.due_step, counters.wake_ns = self.jobs.next_due()
        # An alert that landed inside that line was overwritten, so look once more.
        if team.meeting_ahead() or self.jobs.count() or meetings.is_wanted():
            counters.alert()
        return self.shutdown.ends_loops

    def note_going_on(self, is_leaving: bool = False) -> None:
        self.shutdown.note_caught()
        if not is_leaving:
            self.breaks.note_loop_running()
            self.shutdown.errors.refuse_if_stopped()

    def end_pass(self) -> None:
        """Meet, and hold a snapshot if the code below the batch loop may be slow."""
        self.cross(Place.BATCHES_END)
        self._hold_through(EPOCH_END, Place.BATCHES_END)

    def note_break(self, loop: str) -> None:
        """Hold a snapshot if the code after a `break` may be slow. What is due waits for a boundary."""
        breaks, shutdown, is_outermost = self.breaks, self.shutdown, loop != OUT_OF_PASS
        if not self.checkpoint or shutdown.errors.is_torn or shutdown.raised is not None:
            return
        if not breaks.is_seen_by_all(lambda: self._meetings.all_reach("break")):
            return
        self.jobs.count()
        self._meetings.meet(Place.BREAK)
        # A program that breaks out because it is being stopped must go on from here when it is restarted.
        is_stopping = shutdown.has_told_program or (is_outermost and shutdown.reason is not None)
        with breaks.having_left(None if is_stopping else loop):
            self._hold_through(AFTER_LOOP if is_outermost else EPOCH_END, Place.BREAK)
        if is_outermost:
            breaks.note_last_loop_left()
        self._context.counters.alert()

    def resumes_after(self, loop: str) -> bool:
        """Whether the checkpoint is of a `break` out of `loop`. It says so once."""
        if self.breaks.left_loop and self.checkpoint:
            self.checkpoint.note_changed()  # the next save must no longer say it
        return self.breaks.take(loop)

    def save_before_raising(self) -> None:
        """Save where the loader has raised, if it has on all ranks: any other rank is in its next step."""
        checkpoint, shutdown = self.checkpoint, self.shutdown
        if not checkpoint or not checkpoint.has_news(shutdown.finished) or shutdown.errors.is_torn:
            return
        if not shutdown.has_stopped and self._meetings.all_reach("loader"):
            checkpoint.save(self._state())

    def _settle(self, place: Place, run_owed: bool) -> None:
        meetings, shutdown, is_final = self._meetings, self.shutdown, place in FINAL
        meetings.meet(place, prompt=meetings.follows_best_value(place))
        if self.breaks.is_after_last_loop and meetings.agreed.rescued and ends_in_failure(shutdown.reason):
            shutdown.stop_here()  # the held snapshot is the last save, and a restart runs on from the `break`
            if self.checkpoint:
                self.checkpoint.saver.begin_last_save(shutdown.reason)
        # After a stop in mid-epoch the code below the batch loop runs, and will again: save none of it.
        if shutdown.phase is not Phase.STOPPED:
            if run_owed and not (is_final and meetings.agreed.torn):
                self._run_jobs(place)
            stops_here = shutdown.is_hurried or shutdown.phase is Phase.STOPPING
            self._save_if_due(place, is_last=is_final or stops_here)
            if stops_here:
                shutdown.stop_here()
            else:
                self._snapshot_if_due(place)
        if is_final or shutdown.phase is Phase.STOPPED:
            self._complete(place)

    def _run_jobs(self, place: Place) -> None:
        needs_meeting = False  # a job may have logged a best value, or asked for something
        for job in list(self.jobs.users.values()):
            if not job.is_ready(place):
                continue
            self._await_then(job, place, may_save=True)
            agreed = self._meetings.agreed
            if job.put_off or (job.name in agreed.slow and self.shutdown.is_hurried and self.checkpoint):
                break  # it stays owed in the checkpoint, with those after it, and they run on the resume
            is_held = agreed.may_be_slow(job.name) and self._hold_snapshot(place)
            self._run(job)
            if is_held:
                self._meetings.meet(place)
            needs_meeting = not is_held
        if needs_meeting:
            self._meetings.meet(place)

    def _run(self, job: UserJob) -> None:
        try:
            # When a timer fires must not change what training draws.
            with self._streams.independent() if job.timer else contextlib.nullcontext():
                job.run()
        except BaseException as error:
            self.shutdown.errors.note_failure(f"job {job.name!r}", error)
            raise
        if self.checkpoint:
            self.checkpoint.note_changed()

    def _await_then(self, job: UserJob, place: Place, may_save: bool) -> None:
        """Wait until the job's last `then` has ended on every rank, or the run is to be ended."""
        is_first_wait = True
        while job.put_off and not self.shutdown.is_hurried:
            if job.then and job.is_busy():
                with job.waits:
                    job.then.wait(until_overdue=is_first_wait)
            self._meetings.meet(place)
            is_overdue = is_first_wait and job.put_off and not self.shutdown.is_hurried
            if is_overdue and may_save and self.checkpoint:
                self.checkpoint.owe()  # the `then` may never end
                self._save_if_due(place, is_last=False)
            is_first_wait = False

    def _save_if_due(self, place: Place, is_last: bool) -> None:
        checkpoint = self.checkpoint
        if not (checkpoint and (checkpoint.is_demanded or is_last or checkpoint.is_ready(place))):
            return
        if is_last:
            checkpoint.saver.begin_last_save(self.shutdown.reason)
        if self._meetings.agreed.torn:
            return  # the save stays due, for the end of the next whole step
        checkpoint.begin()
        if not (checkpoint.is_demanded or checkpoint.has_news(self.shutdown.finished)):
            checkpoint.pass_over()
        elif is_last or checkpoint.saver.is_irreplaceable() or self._writer_is_free(place, to_save=True):
            checkpoint.save(self._state())
        else:
            checkpoint.stay_due()

    def _snapshot_if_due(self, place: Place) -> None:
        snapshots = self.jobs.snapshots
        if snapshots and snapshots.is_ready(place) and not self._meetings.agreed.torn:
            snapshots.take(self._state())

    def _complete(self, place: Place) -> None:
        """Wait until all is durable and done, then raise what the reason calls for."""
        saver = self.checkpoint.saver if self.checkpoint else None
        if saver:
            saver.wait()
        self._meetings.meet(place)
        for job in self.jobs.users.values():
            self._await_then(job, place, may_save=False)
        self.shutdown.raise_outcome(saver.take_failure() if saver else None)

    def _hold_through(self, work: str, place: Place) -> None:
        if not self.shutdown.has_stopped and self._meetings.agreed.may_be_slow(work):
            self._hold_snapshot(place)

    def _hold_snapshot(self, place: Place) -> bool:
        """Return whether one could be taken."""
        checkpoint = self.checkpoint
        if not checkpoint or self._meetings.agreed.torn or not self._writer_is_free(place, to_save=False):
            return False
        checkpoint.hold_snapshot(self._state())
        return True

    def _writer_is_free(self, place: Place, to_save: bool) -> bool:
        """Wait for the write under way on every rank. Training does not wait for a failing disk."""
        if (checkpoint := self.checkpoint) and checkpoint.put_off:
            with checkpoint.waits:
                checkpoint.saver.wait_while_healthy(to_save)
            self._meetings.ask_if_busy(checkpoint, place)
            return not checkpoint.put_off
        return True

    def _state(self) -> JobsState:
        return self.jobs.state(self.shutdown.finished, self.breaks.left_loop)
