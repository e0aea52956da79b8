"""How far the run is: a bar on a terminal, and now and then a plain line anywhere else."""

import contextlib
import sys
from collections.abc import Mapping
from typing import NamedTuple

from stepkeeper._base import format_secs, import_lock, printable
from stepkeeper._run._screen import Screen
from stepkeeper.looper import Schedule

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
        return f"step {self.step:,}" + (f"/{self.total_steps:,}" if self.total_steps else "")

    def details(self) -> list[str]:
        details = [format_rate(self.steps_per_sec)] if self.steps_per_sec else []
        if self.secs_left is not None:
            details.append(f"{format_secs(self.secs_left)} left")
        if self.saved_step is not None:
            details.append(f"saved {self.saved_step:,}")
        return details + [f"{printable(name)}={format_value(value)}" for name, value in self.latest.items()]


def format_rate(steps_per_sec: float) -> str:
    if steps_per_sec < 1:
        return f"{format_secs(1 / steps_per_sec)}/step"
    return f"{steps_per_sec:,.0f} steps/s" if steps_per_sec >= 100 else f"{steps_per_sec:.3g} steps/s"


def format_value(value: float | str) -> str:
    return f"{value:.4g}" if isinstance(value, float) else printable(str(value))


class Bar:
    def __init__(self, screen: Screen) -> None:
        with import_lock:
            import tqdm

        self._tqdm = tqdm
        self._screen = screen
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
            line += self._tqdm.tqdm.format_meter(
                done, progress.total_steps, 0, ascii=self._is_ascii, bar_format=shape
            )
        for detail in progress.details():
            if self._tqdm.utils.disp_len(f"{line}  {detail}") <= width:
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
