"""All that one attempt writes about itself, and the thread that keeps it current."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import monotonic_ns

from stepkeeper._base import Guard, Hook
from stepkeeper._loop import Reliability, RunContext
from stepkeeper.checkpoint import CheckpointManager, LeaseLostError
from stepkeeper.looper import SlowingSchedule, Ticker

from ._feeds import Feeds
from ._folder import RunFolder, RunFolderError, read_json
from ._gauges import GpuWatch, Rate
from ._journal import Journal
from ._ledger import Ledger, start_of_attempt
from ._metrics import Metrics, MetricsState
from ._metrics_file import spelled
from ._records import Ending, RankRecord, TimeSplit
from ._requests import Inbox
from ._segments import join_segments
from ._sinks import Sink

MAX_DETAIL = 500  # characters of why an attempt ended


@dataclass
class Trainer:
    """What a run knows of the checkpoints of a trainer that saves and restores its state by itself."""

    saved_step: int  # at first the step that it has resumed from, or 0
    checkpoint: str | None  # the path of that step's, if it is known
    save_secs: float  # the longest save so far, or at first a guess


class Recorder:
    """`open` it before the restore and `begin` it after. A run with no folder records in memory alone."""

    metrics: Metrics  # from `begin` on

    def __init__(
        self,
        context: RunContext,
        folder: RunFolder | None,
        checkpoints: CheckpointManager | None,
        trainer: Trainer | None,
    ) -> None:
        """If there is a `trainer`, it saves, and `checkpoints` only holds the claim on the folder."""
        self.context, self._counters = context, context.counters
        self.folder, self.checkpoints, self.trainer = folder, checkpoints, trainer
        self.guard = Guard(Exception, "the run goes on")
        self.ledger = Ledger(context.stats, context.counters, start_of_attempt())
        self._journal = Journal(context, self.ledger, self.guard)
        self._inbox: Inbox | None = None
        self._check_claim = checkpoints.storage.check_claim if checkpoints and context.leads else lambda: None
        self._first_step: int | None = None  # None until `begin`
        self.is_starting_up = True
        self._rate = Rate()
        self._steps_per_sec: float | None = None
        self._snapshot_split: TimeSplit | None = None
        self._ticker = Ticker("stepkeeper-files")
        self._feeds: Feeds | None = None
        self.has_state = True  # False if the checkpoints hold only the counts
        self.on_sharing: Hook[[TimeSplit]] = Hook()  # the totals at a snapshot that the launcher may write

    @property
    def saved_step(self) -> int | None:
        if self.trainer:
            return self.trainer.saved_step or None
        return self.checkpoints.saved_step if self.checkpoints else None

    @property
    def trainer_checkpoint(self) -> str | None:
        return self.trainer.checkpoint if self.trainer else None

    @property
    def attempt_number(self) -> int | None:
        return self._journal.attempt_number

    def reliability(self, counts_kills: bool) -> Reliability:
        return self._journal.history.reliability(counts_kills)

    def cut_thens(self, under_way: Sequence[Mapping[str, int]]) -> dict[tuple[str, int], list[int]]:
        """By job and step, the ranks on which the last attempt crashed before a call was known to have ended.

        `under_way` has each rank's calls at the checkpoint, as a step for each job. For rank 0 only.
        """
        before, folder = self._journal.history.last_entered, self.folder
        if not (folder and before and before.ending and before.ending.is_crash):
            return {}
        busy = {rank: calls for rank, calls in enumerate(under_way[: before.ranks]) if calls}
        paths = {rank: folder.totals(before.number, rank) for rank in busy if rank}
        finished = {0: before.finished_thens}
        with self.guard("read the last attempt's stats"):
            folder.fetch(*paths.values())
        for rank, path in paths.items():
            with contextlib.suppress(RunFolderError, OSError):
                finished[rank] = read_json(path, RankRecord).attempt.finished_thens
        cut = defaultdict(list)
        for rank, calls in busy.items():
            for job, step in calls.items():
                if step > max(before.first_step or 0, finished.get(rank, {}).get(job, -1)):
                    cut[job, step].append(rank)
        return cut

    def open(self, launcher_pid: int | None) -> None:
        """Claim the folder, and show there that an attempt is starting."""
        if self.folder and self.checkpoints:
            token = self._journal.open(self.folder, self.checkpoints, launcher_pid)
            if self.context.leads:
                earlier = self._journal.history.attempts if launcher_pid else []
                restarted = {each.token for each in earlier[-1:] if each.launcher_pid == launcher_pid}
                self._inbox = Inbox(self.folder, token, restarted, self.context)
            self._journal.write_totals()
            self._send()
        self._ticker.start(SlowingSchedule(monotonic_ns(), 0.1, 0.5, growth=1 / 50), self._keep_current)

    def begin(
        self, is_resumed: bool, saved: MetricsState | None, best_name: str | None, sinks: Mapping[str, Sink]
    ) -> None:
        counters, folder = self._counters, self.folder if self.context.leads else None
        self.metrics = Metrics(
            counters, folder, self.guard, self._check_claim, best_name, self.attempt_number or 0
        )
        self.metrics.on_backlog.subscribe(self._ticker.wake)
        self.ledger.go_on_from(counters.step)
        if folder:
            join_segments(folder, min(counters.step, saved.get("noted_below", counters.step) if saved else 0))
        has_gone_back = self.checkpoints is not None and self.checkpoints.has_gone_back
        self._journal.keep_earlier_work(counters.step if is_resumed else None, has_gone_back)
        if self.trainer and is_resumed:
            saved = self.metrics.state_in_file()
        if folder:
            self.metrics.resume(saved)
        if sinks and self.context.leads:
            self._feeds = Feeds(sinks, folder, counters)
            self.metrics.on_rows.subscribe(self._feeds.offer)
        self._gpu = GpuWatch(self.context.gpu_memory, counters.step)
        self._first_step = counters.step
        self._journal.before_write.subscribe(self._fill_in)
        self._journal.write_totals()
        if folder:
            folder.send()  # what going back would overwrite must be safe first

    def end_start_up(self) -> None:
        self.ledger.end_start_up()
        self.is_starting_up, self._rate = False, Rate()

    def measure_rate(self) -> float | None:
        self._steps_per_sec = self._rate.note(time.monotonic(), self._counters.step)
        return self._steps_per_sec

    def state(self) -> MetricsState:
        """Called on rank 0's training thread, with each snapshot."""
        self._snapshot_split = self.ledger.split()
        return self.metrics.state()

    def before_commit(self) -> None:
        if self._snapshot_split:
            self.metrics.before_commit()
            self._journal.note_save(self._snapshot_split)
            if self.folder:
                self.folder.send(with_records=False)  # if this fails, the save is tried again

    def before_sharing(self) -> None:
        if self._snapshot_split:
            self.metrics.before_sharing()
            self.on_sharing(self._snapshot_split)

    def note_contents(self, has_state: bool) -> None:
        self.has_state = has_state

    def note_trainer_checkpoint(self, path: str) -> None:
        assert self.trainer
        self.metrics.note_trainer_checkpoint()
        self.trainer.checkpoint, self.trainer.saved_step = path, self._counters.step
        self._journal.note_save(self.ledger.split())

    def close_sinks(self, ending: Ending, secs: float) -> None:
        """Call it after `stop`, which hands the sinks their last rows."""
        if self._feeds:
            self._feeds.close(ending, secs)

    def stop(self, is_row_final: bool) -> None:
        """Write the last metrics. `is_row_final` says that a restart goes on from this very step."""
        self._ticker.stop()
        if self._first_step is not None:
            self.metrics.close(is_row_final)

    def write_ending(self, ending: Ending) -> None:
        self._journal.end(ending)
        self._answer_requests()
        self._send()

    def has_folder(self) -> bool:
        try:
            self._check_claim()
        except LeaseLostError, FileNotFoundError:
            return False
        except OSError:
            pass  # a disk that fails is no sign that the folder has gone
        return True

    def release(self, is_launched: bool) -> None:
        """The launcher, if there is one, may yet need the working copies of a run in a bucket."""
        try:
            if self.attempt_number:
                self._send()
            self._journal.release()
            if self.folder:
                self.folder.close(keeps_scratch=is_launched)
        finally:
            if self.checkpoints:
                self.checkpoints.storage.release()

    def _send(self) -> None:
        if self.folder:
            with self.guard("send the run's stats and metrics"), contextlib.suppress(LeaseLostError):
                self.folder.send()

    def _keep_current(self) -> None:
        self._answer_requests()
        if self._first_step is not None:
            self._stop_if_replaced()
            if self.folder:
                with self.guard("watch the GPU"):
                    self._gpu.sample(self._counters.step)
            self.metrics.flush()
        if self.folder:
            with self.guard("write the run's stats"):
                self.ledger.split()  # this reads quick steps before they leave the collector
            self._journal.tick()

    def _answer_requests(self) -> None:
        if self._inbox:
            with self.guard("read requests"):
                self._check_claim()
                self._inbox.poll(self.saved_step, can_save=self._first_step is not None)

    def _stop_if_replaced(self) -> None:
        try:
            self._check_claim()
        except LeaseLostError as error:
            if not self.context.stop.requested.is_set:
                self.context.stop.fail(error)
        except OSError:
            pass  # the next save waits for the disk

    def _fill_in(self, record: RankRecord) -> None:
        record.attempt.first_step, record.attempt.saved_step = self._first_step, self.saved_step
        record.attempt.finished_thens = dict(self.context.finished_thens)
        record.epoch, record.total_steps = self._counters.epoch, self._counters.total_steps
        record.latest, record.gpu = spelled(self.metrics.latest), self._gpu.use
        record.steps_per_sec, record.stopping = self._steps_per_sec, None
        record.has_state, record.has_trainer = self.has_state, self.trainer is not None
        record.trainer_checkpoint = self.trainer_checkpoint
        if reason := self.context.stop.reason:
            record.stopping = reason.detail[:MAX_DETAIL] or "request_stop()"
        if checkpoints := self.checkpoints:
            record.best_step, record.disk_trouble = checkpoints.best.step, checkpoints.retry.trouble()
