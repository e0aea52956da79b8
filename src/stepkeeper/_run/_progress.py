"""What the user sees of a run: a bar or plain lines, what it waits for, and how it ended."""

import contextlib
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from time import monotonic_ns
from typing import NamedTuple

from stepkeeper._base import format_secs, import_lock, log, printable
from stepkeeper._history import Ending
from stepkeeper.looper import Schedule, SlowingSchedule, Ticker

from ._screen import Screen, is_terminal
from ._training import Training

LINE_EVERY_SECS = 60.0
_BAR_COLUMNS = 20


class Progress(NamedTuple):
    step: int
    total_steps: int | None
    steps_per_sec: float | None
    saved_step: int | None = None
    latest: Mapping[str, float | str] = {}

    @property
    def secs_left(self) -> float | None:
        if self.total_steps is None or not self.steps_per_sec or self.step >= self.total_steps:
            return None
        return (self.total_steps - self.step) / self.steps_per_sec

    def position(self) -> str:
        return f"step {format_step(self.step, self.total_steps)}"

    def details(self) -> list[str]:
        details = [format_rate(self.steps_per_sec)] if self.steps_per_sec else []
        if self.secs_left is not None:
            details.append(f"{format_secs(self.secs_left)} left")
        if self.saved_step is not None:
            details.append(f"saved {self.saved_step:,}")
        return details + format_metrics(self.latest)


def format_step(step: int, total_steps: int | None) -> str:
    return f"{step:,}/{total_steps:,}" if total_steps else f"{step:,}"


def format_rate(steps_per_sec: float) -> str:
    if steps_per_sec < 1:
        return f"{format_secs(1 / steps_per_sec)}/step"
    return f"{steps_per_sec:,.0f} steps/s" if steps_per_sec >= 100 else f"{steps_per_sec:.3g} steps/s"


def format_metrics(values: Mapping[str, float | str]) -> list[str]:
    return [f"{printable(name)}={format_value(value)}" for name, value in values.items()]


def format_value(value: float | str) -> str:
    return f"{value:.4g}" if isinstance(value, float) else printable(str(value))


class Bar:
    def __init__(self, screen: Screen) -> None:
        with import_lock:
            import tqdm

        self._screen, self._format_meter, self._width_of = screen, tqdm.tqdm.format_meter, tqdm.utils.disp_len
        self._shown: object = None
        self._is_ascii = "utf" not in (getattr(sys.stderr, "encoding", None) or "").lower()

    def show(self, progress: Progress, now: int) -> None:
        width = self._screen.width - 1  # a full line would wrap
        # While nothing happens nothing is drawn, or a debugger's prompt would be painted over.
        news = width, progress._replace(steps_per_sec=None)
        if news == self._shown:
            return
        self._shown = news
        line = progress.position()
        if progress.total_steps:
            done, columns = min(progress.step, progress.total_steps), min(width // 8, _BAR_COLUMNS)
            shape = f" |{{bar:{columns or 1}}}|"
            line += self._format_meter(done, progress.total_steps, 0, ascii=self._is_ascii, bar_format=shape)
        for detail in progress.details():
            if self._width_of(f"{line}  {detail}") <= width:
                line += f"  {detail}"
        self._screen.show(line[:width])


class Lines:
    def __init__(self, now: int) -> None:
        self._schedule = Schedule.every(LINE_EVERY_SECS, now)

    def show(self, progress: Progress, now: int) -> None:
        if now >= self._schedule.due:
            self._schedule.advance(now)
            line = ", ".join([progress.position(), *progress.details()[:20]])
            with contextlib.suppress(OSError, ValueError, AttributeError):  # stderr is closed, or None
                sys.stderr.write(f"stepkeeper: {line}\n")
                sys.stderr.flush()


class Reporter:
    """It has its own thread, so that a slow disk does not freeze the bar, nor a stuck terminal the files."""

    def __init__(self, training: Training, progress: bool | None) -> None:
        self._context = context = training.context
        self._training, self._recorder = training, training.recorder
        self._first_counts = context.counters.step, context.counters.epoch
        if training.is_resumed and context.leads:
            self._tell_of_resume()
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
        self.show_progress()
        if self._screen:
            self._screen.close()

    def show_progress(self) -> None:
        counters, recorder = self._context.counters, self._recorder
        with recorder.guard("show progress"):
            rate, latest = recorder.measure_rate(), recorder.metrics.latest
            if self._display:
                saved_step = recorder.saved_step if recorder.has_state else None
                progress = Progress(counters.step, counters.total_steps, rate, saved_step, latest)
                self._display.show(progress, monotonic_ns())

    def announce(self, ending: Ending, has_folder: bool) -> None:
        line = f"at step {self._context.counters.step:,}, {ending}"
        if not has_folder:
            line += "; the run's folder is gone, or another run has taken it over"
        elif self._recorder.folder:
            line += f"; {self._what_is_saved()}"
        say = log.info if ending.kind == "finished" else log.warning
        say(line)
        if ending.kind == "finished" and self._had_nothing_to_do():
            self._tell_how_to_go_on()
        best, logged = self._training.best, list(self._recorder.metrics.latest)
        has_ended_well = ending.kind in ("finished", "requested")
        if best and best.name not in (None, *logged) and not best.score_to_beat() and has_ended_well:
            missing = f"keep_best names {best.name!r}, which was never logged"
            log.warning(f"{missing}, so no best checkpoint was kept", logged=logged[:20])

    def _tell_of_resume(self) -> None:
        training, recorder = self._training, self._recorder
        assert recorder.folder
        line = f"resumed {recorder.folder.location} at step {self._context.counters.step:,}"
        if recorder.trainer_checkpoint:
            line += f", from the trainer's {recorder.trainer_checkpoint}"
        elif training.shutdown.finished:
            line += "; it has finished already"
        if unsaved := training.resumed and training.resumed.get("unlisted", {}).get("unsaved"):
            line += f", but not exactly: the checkpoint does not account for {', '.join(unsaved)}"
        log.warning(line)

    def _what_is_saved(self) -> str:
        recorder, saved, rescuer = self._recorder, self._recorder.saved_step, self._training.rescuer
        rescued = max(rescuer.parts_left.values(), default=-1) if rescuer else -1
        restart = f"a restart goes on from step {rescued:,} if every rank has written its part"
        if saved is None:
            return restart if rescued >= 0 else "nothing is saved"
        if recorder.trainer:
            where = f" in {recorder.trainer_checkpoint}" if recorder.trainer_checkpoint else ""
            return f"the trainer has saved step {saved:,}{where}"
        if not recorder.has_state:
            return f"the state is empty, so a restart goes on from step {saved:,} with nothing but that count"
        return f"step {saved:,} is saved" + (f"; {restart}" if rescued > saved else "")

    def _had_nothing_to_do(self) -> bool:
        counters, has_begun_loop = self._context.counters, not self._recorder.is_starting_up
        return (
            self._training.is_resumed
            and has_begun_loop
            and (counters.step, counters.epoch) == self._first_counts
        )

    def _tell_how_to_go_on(self) -> None:
        assert self._recorder.folder
        why, further = "has reached its total", "To train further, raise the total. "
        place, checkpoint = self._recorder.folder.location, self._recorder.trainer_checkpoint
        if self._training.shutdown.finished:
            why, further = "was ended by run.finish()", "To train further, use `stepkeeper fork`. "
        elif self._recorder.trainer:
            why, further = "had ended", ""
        afresh = f"To start afresh, choose another directory, or move {place} away"
        if checkpoint and not Path(checkpoint).is_relative_to(place):
            afresh += f"; and do the same for the trainer's {Path(checkpoint).parent}"
        log.warning(
            f"nothing to do: the run {why} at step {self._context.counters.step:,}. {further}{afresh}"
        )

    def _tick(self) -> None:
        self.show_progress()
        if self._training.checkpoints:
            self._training.checkpoints.retry.report_stall()
        reason = self._context.stop.reason
        if self._context.leads and reason and reason.kind == "signal" and not self._training.shutdown.reason:
            self._ticks_since_signal += 1
            if self._ticks_since_signal == 2:  # a quick step has ended by now, and needs no such line
                will_save = self._recorder.folder and self._recorder.has_state
                then = "saving and stopping" if will_save else "stopping"
                again = "; a second Ctrl-C quits without saving" if reason.signum == signal.SIGINT else ""
                log.warning(f"got {reason.detail}: {then} after this step{again}")
