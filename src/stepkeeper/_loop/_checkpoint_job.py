"""The checkpoint's part in a boundary: whether a save is due, and taking its snapshot or one to hold."""

import logging
from typing import Any

from stepkeeper._base._log import log
from stepkeeper._loop._counters import StepCounters
from stepkeeper._loop._held_snapshot import HeldSnapshot, SaverProtocol
from stepkeeper._loop._job import Job, Period
from stepkeeper._loop._proposal import RankProposal
from stepkeeper.coordinator import Coordinator
from stepkeeper.looper._tick import Tick

CHECKPOINT = "checkpoint"

Memo = dict[str, Any]  # what a checkpoint stores of the boundary


class CheckpointJob:
    """It acts only on what the ranks have agreed, so all of them save at the same boundaries."""

    def __init__(
        self,
        saver: SaverProtocol,
        period: Period,
        milestones: int | None,
        counters: StepCounters,
        coord: Coordinator,
    ) -> None:
        self.saver, self._counters = saver, counters
        self.job = Job(CHECKPOINT, period, counters, coord, saver.is_busy, milestones)
        self.hold = HeldSnapshot(saver)
        self._hold_tick = Tick(coord.stats.series(f"{CHECKPOINT}/hold"), None, coord._is_clean)
        self.is_demanded = False  # by `run.save()`, or by a best value
        self._saved: tuple[int, int, bool] | None = None
        self.note_saved(finished=False)

    def note_saved(self, finished: bool) -> None:
        self._saved = self._counters.step, self._counters.epoch, finished

    def note_changed(self) -> None:
        """The state may differ from the last checkpoint's, although the counts do not."""
        self._saved = None

    def has_news(self, finished: bool) -> bool:
        return self._saved != (self._counters.step, self._counters.epoch, finished)

    def note_meeting(self, agreed: RankProposal, held: Any) -> None:
        """`held` is the snapshot that this rank held until the meeting, unless it is written already."""
        self.saver.best_was_logged = False
        if agreed.rescued or agreed.unsaved:
            self.note_changed()
        if agreed.rescued:
            self.job.put_off = self.job.was_busy = True
            if held is not None:
                self.saver.write(held)  # the other ranks' writers are waiting for this part
        if agreed.save:
            self.is_demanded = True
            self.saver.insist()
        if agreed.best is not None and agreed.torn:
            self.saver.drop_best()
            why = "an error has cut a step or a job short, and the state may be half updated"
            log(logging.WARNING, f"step {self._counters.step:,} is not kept as the best: {why}")
        elif agreed.best is not None:
            self.is_demanded = True
            self.saver.accept_best(agreed.best)

    def save(self, memo: Memo) -> None:
        with self.job.tick:
            snapshot = self.saver.snapshot(memo)
            self.job.tick.nbytes = snapshot.nbytes
            self.saver.write(snapshot)
        self.note_saved(memo["finished"])
        self.is_demanded, self.job.put_off = False, True

    def hold_snapshot(self, memo: Memo) -> None:
        with self._hold_tick:
            snapshot = self.saver.snapshot(memo)
            self._hold_tick.nbytes = snapshot.nbytes
        self.hold.open(snapshot)
