"""The time limit and the step watchdog: two actors that sleep until they have something to do."""

import logging
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable

from stepkeeper._base._latch import Latch
from stepkeeper._base._log import log
from stepkeeper._base._threads import Thread
from stepkeeper.coordinator._reasons import StopReason

STALLED_STATUS = 124  # as timeout(1) exits


def slurm_time_left() -> float | None:
    """The seconds until Slurm ends this job, if it has said when."""
    text = os.environ.get("SLURM_JOB_END_TIME", "").strip()
    if not text:
        return None
    if not text.isdecimal() or int(text) <= time.time():
        log(
            logging.WARNING, "ignoring SLURM_JOB_END_TIME, which is not a Unix time in the future", value=text
        )
        return None
    return int(text) - time.time()


def keep_time_limit(
    deadline: float, needed_secs: Callable[[], float], request: Callable[[StopReason], None], over: Latch
) -> None:
    """Request a stop `needed_secs()` before the monotonic `deadline`, unless `over` is set first."""

    def watch() -> None:
        # The need grows as steps and saves are measured, so never sleep the whole way.
        while (left := deadline - needed_secs() - time.monotonic()) > 0:
            if over.wait(max(left / 8, min(left, 0.02))):
                return
        request(StopReason("time_limit", "the time limit is near"))

    if math.isfinite(deadline):
        Thread(watch, name="stepkeeper-time-limit").start()


def keep_watch(
    timeout_secs: float,
    last_progress_ns: Callable[[], int],
    on_stall: Callable[[StopReason], None],
    over: Latch,
) -> None:
    """Call `on_stall` if `last_progress_ns()` falls `timeout_secs` behind, unless `over` is set first."""

    def watch() -> None:
        since = time.monotonic()
        while (due := max(since, last_progress_ns() / 1e9) + timeout_secs) > (now := time.monotonic()):
            if over.wait(due - now):
                return
            if time.monotonic() > due + 1:
                since = time.monotonic()  # the whole process was suspended, which is not the step's fault
        on_stall(StopReason("stalled", f"no step, job or span ended within {timeout_secs:g} s"))

    Thread(watch, name="stepkeeper-watchdog").start()


def print_all_stacks() -> None:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    for ident, frame in sys._current_frames().items():
        if ident != threading.get_ident():
            stack = "".join(traceback.format_stack(frame))
            print(f"Thread {names.get(ident, ident)!r}:\n{stack}", file=sys.stderr, flush=True)
