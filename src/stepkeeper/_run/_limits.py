"""The time limit and the step watchdog: two waits, each for a thread of its own."""

import functools
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple

from stepkeeper._base import Duration, Latch, log, to_seconds
from stepkeeper._loop import RunContext


class TimeLimit(NamedTuple):
    secs: float
    deadline: float  # on the monotonic clock
    is_slurms: bool


def time_limit_from_now(given: Duration | None) -> TimeLimit | None:
    """By default, Slurm's."""
    secs = _slurm_time_left() if given is None else to_seconds(given, "time_limit_secs")
    if secs is None or math.isinf(secs):
        return None
    return TimeLimit(secs, time.monotonic() + secs, is_slurms=given is None)


def _slurm_time_left() -> float | None:
    """The seconds until Slurm ends this job, if it has said when."""
    text = os.environ.get("SLURM_JOB_END_TIME", "").strip()
    return int(text) - time.time() if text.isdecimal() and int(text) > time.time() else None


@functools.cache
def warn_of_unknown_end(job: str | None, end_time: str | None) -> None:
    """Once, however many runs the process makes. It takes the values of Slurm's two variables."""
    if end_time:
        why = f"SLURM_JOB_END_TIME is {end_time!r}, which is not a Unix time in the future"
    elif job:
        why = "SLURM_JOB_END_TIME is not set, as before Slurm 23.02"
    else:
        return
    log.warning(f"the end of this Slurm job is unknown: {why}. To save ahead of it, pass time_limit_secs")


def wait_for_time_limit(
    limit: TimeLimit, context: RunContext, save_secs: Callable[[], float], over: Latch
) -> bool:
    """Return True once the run must stop in order to be saved in time, or False when `over` is set."""
    # The need grows as steps and saves are measured, so never sleep the whole way.
    while (left := limit.deadline - _secs_to_stop(limit, context, save_secs()) - time.monotonic()) > 0:
        if over.wait(max(left / 8, min(left, 0.02))):
            return False
    return True


def _secs_to_stop(limit: TimeLimit, context: RunContext, save_secs: float) -> float:
    longest = {row.name: row.max_secs for row in context.stats.summary()}
    step = longest.get("step", 0) + longest.get("data", 0)
    # The step under way, those that agreeing takes, a write under way, the last one, and the exit.
    steps = 1.5 if context.is_alone else 3.5
    needed = steps * step + 2.5 * save_secs
    # A guess, or one slow save long ago, must not keep every attempt from training at all.
    if "checkpoint/write" not in longest:
        needed = min(needed, max(limit.secs / 2, steps * step))
    return needed + min(limit.secs / 20, 10)


def wait_for_stall(timeout_secs: float, context: RunContext, over: Latch) -> bool:
    """Return True once training has ended nothing for `timeout_secs`, or False when `over` is set."""
    since = time.monotonic()
    while True:
        waited_until_ns = min(context.counters.waited_until_ns, time.monotonic_ns())
        last_progress = max(waited_until_ns, context.stats.last_end_ns(context.training_thread_id)) / 1e9
        due, now = max(since, last_progress) + timeout_secs, time.monotonic()
        if due <= now:
            return True
        if over.wait(due - now):
            return False
        if time.monotonic() > due + 1:
            since = time.monotonic()  # the whole process was suspended, which is not the step's fault


def print_all_stacks() -> None:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    for ident, frame in sys._current_frames().items():
        if ident != threading.get_ident():
            stack = "".join(traceback.format_stack(frame))
            print(f"Thread {names.get(ident, ident)!r}:\n{stack}", file=sys.stderr, flush=True)
