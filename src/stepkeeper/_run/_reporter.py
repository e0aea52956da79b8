"""What the user sees of a run: its progress, what it waits for, and how it ended."""

import logging
import signal
import sys
from time import monotonic_ns

from stepkeeper._base import log
from stepkeeper._history import Ending
from stepkeeper._loop import RunContext
from stepkeeper._run._progress import Bar, Lines, Progress
from stepkeeper._run._screen import Screen, is_terminal
from stepkeeper._run._training import Training
from stepkeeper.looper import SlowingSchedule, Ticker


class Reporter:
    """It has its own thread, so that a slow disk does not freeze the bar, nor a stuck terminal the files."""

    def __init__(self, context: RunContext, training: Training, progress: bool | None) -> None:
        self._context, self._training, self._recorder = context, training, training.recorder
        self._screen: Screen | None = None
        self._display: Bar | Lines | None = None
        if progress or (progress is None and is_terminal(sys.stderr)):
            self._screen = Screen()  # the other ranks draw no bar, but must erase rank 0's
            if context.leads:
                self._display = Bar(self._screen)
        elif progress is None and context.leads:
            self._display = Lines(monotonic_ns())
        self._ticks_since_signal = 0
        self._ticker = Ticker("stepkeeper-progress")

    def start(self) -> None:
        self.show_progress()
        self._ticker.start(SlowingSchedule(monotonic_ns(), 0.1, 0.2, growth=1 / 50), self._tick)

    def stop(self) -> None:
        self._ticker.stop()

    def close(self) -> None:
        if self._screen:
            self._screen.close()

    def show_progress(self) -> None:
        counters, recorder = self._context.counters, self._recorder
        with recorder.guard("show progress"):
            rate, latest = recorder.measure_rate(), recorder.metrics.latest
            if self._display:
                progress = Progress(counters.step, counters.total_steps, rate, recorder.saved_step, latest)
                self._display.show(progress, monotonic_ns())

    def announce(self, ending: Ending, has_folder: bool) -> None:
        line, saved = f"at step {self._context.counters.step:,}, {ending}", self._recorder.saved_step
        if not has_folder:
            line += "; the run's folder is gone"
        elif self._recorder.folder:
            line += "; nothing is saved" if saved is None else f"; step {saved:,} is saved"
        log(logging.INFO if ending.kind == "finished" else logging.WARNING, line)
        best, logged = self._training.best, list(self._recorder.metrics.latest)
        has_ended_well = ending.kind in ("finished", "requested")
        if best and best.name not in (None, *logged) and not best.score_to_beat() and has_ended_well:
            missing = f"keep_best names {best.name!r}, which was never logged"
            log(logging.WARNING, f"{missing}, so no best checkpoint was kept", logged=logged[:20])

    def _tick(self) -> None:
        self.show_progress()
        if self._training.checkpoints:
            self._training.checkpoints.retry.report_stall()
        reason = self._context.stop.reason
        if self._context.leads and reason and reason.kind == "signal" and not self._training.shutdown.reason:
            self._ticks_since_signal += 1
            if self._ticks_since_signal == 2:  # a quick step has ended by now, and needs no such line
                then = "saving and stopping" if self._recorder.folder else "stopping"
                again = "; a second Ctrl-C quits without saving" if reason.signum == signal.SIGINT else ""
                log(logging.WARNING, f"got {reason.detail}: {then} after this step{again}")
