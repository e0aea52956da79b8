"""LooperThread and join against TensorFlow's, APScheduler and bare threads."""

import itertools
import os
import statistics
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from apscheduler.schedulers.background import BackgroundScheduler
from harness import finish, interleave, report

import stepkeeper

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
import tensorflow as tf

LIBRARIES = {"ours": stepkeeper, "TensorFlow": tf.compat.v1.train}
# Exact as a float, or TensorFlow's due times would drift by rounding from those that we measure against.
INTERVAL_SECS = 1 / 64
TIMER_SECS = 2.0


def continuous_tick(library: Any, **arguments: Any) -> float:
    coord, ticks, left = library.Coordinator(), 200_000, 200_000

    def tick(by: int = 1) -> None:
        nonlocal left
        left -= by
        if not left:
            coord.request_stop()

    start = time.perf_counter()
    library.LooperThread.loop(coord, None, tick, **arguments).join()
    return (time.perf_counter() - start) / ticks


def join_delay(library: Any, tick_secs: float) -> float:
    """From the end of a last tick, which was under way at the stop, to the return of `join`."""
    coord, ended = library.Coordinator(), []

    def tick() -> None:
        coord.request_stop()
        time.sleep(tick_secs)
        ended.append(time.perf_counter())

    library.LooperThread.loop(coord, None, tick)
    coord.join()
    return time.perf_counter() - ended[0]


def mean_join_delay(library: Any) -> float:
    # TensorFlow's delay depends on where the end falls between two of its polls.
    return statistics.mean(join_delay(library, secs) for secs in (0.1, 0.2, 0.3, 0.4))


def stop_loopers(count: int) -> float:
    coord = stepkeeper.Coordinator()
    for _ in range(count):
        stepkeeper.LooperThread.loop(coord, 3600, int)
    time.sleep(0.02)
    start = time.perf_counter()
    coord.request_stop()
    coord.join()
    return time.perf_counter() - start


def stop_bare_threads(count: int) -> float:
    event = threading.Event()
    threads = [threading.Thread(target=event.wait, args=[3600]) for _ in range(count)]
    for thread in threads:
        thread.start()
    time.sleep(0.02)
    start = time.perf_counter()
    event.set()
    for thread in threads:
        thread.join()
    return time.perf_counter() - start


# Each runs `tick` for TIMER_SECS, and returns when its first tick was due on the wall clock.
def run_looper(library: Any, tick: Callable[[], None]) -> float:
    first = []

    class Timer(library.LooperThread):
        def start_loop(self) -> None:
            first.append(time.time())

    coord = library.Coordinator()
    (looper := Timer(coord, INTERVAL_SECS, tick)).start()
    time.sleep(TIMER_SECS)
    coord.request_stop()
    looper.join()
    return first[0]


def run_apscheduler(tick: Callable[[], None]) -> float:
    scheduler, first = BackgroundScheduler(timezone=UTC), datetime.now(UTC) + timedelta(seconds=0.01)
    scheduler.add_job(tick, "interval", seconds=INTERVAL_SECS, start_date=first)
    scheduler.start()
    time.sleep(TIMER_SECS)
    scheduler.shutdown()
    return first.timestamp()


def timer_cpu(run: Callable[..., float], lateness: list[float]) -> float:
    """CPU time per tick. Adds to `lateness` how long after its due time each tick began.

    A tick counts as due at the first point of the grid after the tick before it, so one that was skipped
    shows as a whole interval of lateness in the next.
    """
    starts: list[float] = []
    cpu = time.process_time()
    first = run(lambda: starts.append(time.time()))
    cpu = time.process_time() - cpu
    for before, start in itertools.pairwise(starts):
        due = first + ((before - first) // INTERVAL_SECS + 1) * INTERVAL_SECS
        lateness.append(start - due if start >= due else (start - first) % INTERVAL_SECS)
    return cpu / len(starts)


def compare_timers() -> None:
    runs = {name: partial(run_looper, library) for name, library in LIBRARIES.items()}
    runs["APScheduler"] = run_apscheduler
    lateness: dict[str, list[float]] = {name: [] for name in runs}
    cpu = interleave({name: partial(timer_cpu, run, lateness[name]) for name, run in runs.items()})
    report("CPU per timer tick", cpu["ours"], "APScheduler", cpu["APScheduler"], 0.5)
    for percent in (50, 99):
        late = {name: statistics.quantiles(values, n=100)[percent - 1] for name, values in lateness.items()}
        for peer in ("TensorFlow", "APScheduler"):
            report(f"timer lateness, p{percent}", late["ours"], peer, late[peer], 1)


def compare_with_tensorflow(what: str, measure: Callable[[Any], float], target: float, rounds: int) -> None:
    times = interleave({name: partial(measure, library) for name, library in LIBRARIES.items()}, rounds)
    report(what, times["ours"], "TensorFlow", times["TensorFlow"], target)


def main() -> None:
    compare_with_tensorflow("a continuous tick", continuous_tick, 1, 21)
    compare_with_tensorflow("a continuous tick with args", partial(continuous_tick, args=[1]), 1, 21)
    compare_with_tensorflow(
        "a continuous tick with kwargs", partial(continuous_tick, kwargs={"by": 1}), 1, 21
    )
    compare_with_tensorflow("join after a slow last tick", mean_join_delay, 0.05, 3)
    for count in (1, 8, 64):
        times = interleave(
            {"ours": partial(stop_loopers, count), "bare": partial(stop_bare_threads, count)}, 51
        )
        report(
            f"stop to joined, {count} idle", times["ours"], "Event.set and Thread.join", times["bare"], 1.5
        )
    compare_timers()
    finish()


if __name__ == "__main__":
    main()
