import functools
import itertools
import threading
import time
from datetime import timedelta

import pytest

from stepkeeper import Coordinator, LooperTask, LooperThread, OutOfRangeError
from stepkeeper._base._latch import Latch
from stepkeeper.looper import _looper, _schedule

both_loops = pytest.mark.parametrize("interval", [None, 0.001])


class Recorder(LooperThread):
    """Ticks three times, and fails in the hook named `fail_in`."""

    def __init__(self, coord, interval, fail_in=None):
        super().__init__(coord, interval)
        self.calls, self.fail_in = [], fail_in

    def note(self, hook):
        self.calls.append(hook)
        if hook == self.fail_in:
            raise ValueError(hook)

    def start_loop(self):
        self.note("start")

    def run_loop(self):
        self.note("run")
        if self.calls.count("run") == 3:
            self._coord.request_stop()

    def stop_loop(self):
        self.note("stop")


@pytest.fixture
def tick_starts(monkeypatch):
    """Run a 50 ms looper on a made-up clock, with ticks of these lengths. Return their starts, in ms."""
    now = origin = 10**12

    def sleep(latch, timeout):
        nonlocal now
        now += max(round(timeout * 1e9), 0)
        return latch.is_set

    monkeypatch.setattr(_looper, "monotonic_ns", lambda: now)
    monkeypatch.setattr(_schedule, "monotonic_ns", lambda: now)
    monkeypatch.setattr(Latch, "wait", sleep)

    def run(coord, lengths_ms, interval=0.05):
        starts = []

        def tick():
            nonlocal now
            starts.append((now - origin) / 10**6)
            now += lengths_ms[len(starts) - 1] * 10**6
            if len(starts) == len(lengths_ms):
                coord.request_stop()

        LooperThread(coord, interval, tick).run()
        coord.raise_requested_exception()
        return starts

    return run


@pytest.mark.parametrize("interval", [0.05, timedelta(milliseconds=50)])
def test_the_first_tick_is_immediate_and_the_rest_do_not_drift(tick_starts, interval):
    assert tick_starts(Coordinator(), [7, 49, 0, 20], interval) == [0, 50, 100, 150]


def test_ticks_missed_during_a_long_one_are_counted_and_not_fired(tick_starts):
    coord = Coordinator()
    assert tick_starts(coord, [1, 1010, 1, 1]) == [0, 50, 1100, 1150]
    assert coord.stats.summary()[0].missed == 20
    nodes = coord.stats.device_step_stats().node_stats
    assert [(node.scheduled_nanos - nodes[0].scheduled_nanos) // 10**6 for node in nodes] == [
        0,
        50,
        1100,
        1150,
    ]
    assert nodes[1].all_end_rel_micros == 1_010_000


@pytest.mark.parametrize("jump", [3600, -3600])
def test_jumps_of_the_wall_clock_change_nothing(tick_starts, monkeypatch, jump):
    wall = itertools.count(2 * 10**9, jump)
    monkeypatch.setattr(time, "time", lambda: next(wall))
    monkeypatch.setattr(time, "time_ns", lambda: next(wall) * 10**9)
    assert tick_starts(Coordinator(), [1, 1, 1]) == [0, 50, 100]


@pytest.mark.parametrize("interval", [None, 0, 0.001])
def test_the_hooks_run_in_order_and_each_tick_is_recorded(interval):
    coord = Coordinator()
    (looper := Recorder(coord, interval)).start()
    coord.join()
    assert looper.calls == ["start", "run", "run", "run", "stop"]
    device = coord.stats.device_step_stats()
    assert [(node.node_name, node.thread_id) for node in device.node_stats] == [
        ("Recorder", looper.native_id)
    ] * 3


@both_loops
@pytest.mark.parametrize(
    ("hook", "calls"), [("start", "start"), ("run", "start run stop"), ("stop", "start run run run stop")]
)
def test_stop_loop_runs_whenever_start_loop_succeeded(interval, hook, calls):
    coord = Coordinator()
    (looper := Recorder(coord, interval, fail_in=hook)).start()
    with pytest.raises(ValueError, match=hook):
        coord.join()
    assert looper.calls == calls.split()
    assert sum(row.errors for row in coord.stats.summary()) == (hook == "run")


@both_loops
def test_stop_iteration_from_a_target_is_raised_as_itself(interval):
    coord = Coordinator()
    LooperThread.loop(coord, interval, next, [iter("ab")])
    with pytest.raises(StopIteration):
        coord.join()


@both_loops
def test_stop_iteration_may_be_the_clean_stop(interval):
    with Coordinator(StopIteration) as coord:
        LooperThread.loop(coord, interval, next, [iter("ab")])
        coord.wait_for_stop()
    assert [(row.count, row.errors) for row in coord.stats.summary()] == [(3, 0)]


def test_no_tick_is_lost_while_the_stats_are_being_read():
    numbers = iter(range(50_000))
    with Coordinator(StopIteration) as coord:
        LooperThread.loop(coord, None, numbers.__next__)
        while not coord.should_stop():
            coord.stats.summary()
    assert coord.stats.summary()[0].count == 50_001


def test_an_infinite_interval_ticks_once_and_a_stop_ends_the_wait():
    ticked = threading.Event()
    with Coordinator() as coord:
        LooperThread.loop(coord, float("inf"), ticked.set)
        ticked.wait()
    assert coord.stats.summary()[0].count == 1


def test_a_stop_reaches_a_looper_even_if_it_is_cleared_at_once():
    coord = Coordinator()
    looper = LooperThread.loop(coord, None, int)
    coord.request_stop()
    coord.clear_stop()
    looper.join(30)
    assert not looper.is_alive()


def test_records_carry_the_name_and_the_device():
    def end():
        raise OutOfRangeError

    coord = Coordinator()
    renamed = LooperThread(coord, None, end, device="cuda:1")
    renamed.setName("renamed")
    for looper in (LooperThread(coord, None, functools.partial(end)), renamed):
        looper.start()
        looper.join()
        coord.clear_stop()
    rows = [(row.device, row.name) for row in coord.stats.summary()]
    assert rows == [("/device:CPU:0", "end"), ("/device:GPU:1", "renamed")]


def test_the_old_thread_methods_work():
    looper = LooperThread(Coordinator(), 1, name="first")
    assert (looper.getName(), looper.isDaemon(), looper.isAlive()) == ("first", True, False)
    looper.setDaemon(False)
    assert not looper.daemon


def test_the_target_and_its_arguments_are_read_at_each_tick_as_in_tensorflow():
    seen, options = [], {"rate": 1}

    def halve(rate):
        seen.append(rate)
        options["rate"] /= 2
        if len(seen) == 3:
            raise OutOfRangeError

    class OwnTarget(LooperThread):
        def start_loop(self):
            self._target, self._kwargs = halve, options

    coord = Coordinator()
    OwnTarget(coord, None).start()
    coord.join()
    assert seen == [1, 0.5, 0.25]


def test_a_change_to_the_list_of_arguments_is_seen_by_the_next_tick():
    args = [3]

    def count_down(left):
        args[0] = left - 1
        return 1 / left

    coord = Coordinator()
    LooperThread.loop(coord, None, count_down, args)
    with pytest.raises(ZeroDivisionError):
        coord.join()
    assert coord.stats.summary()[0].count == 4


def test_join_waits_for_all_of_a_subclasss_own_run():
    class Longer(LooperThread):
        finished = False

        def run(self):
            super().run()
            time.sleep(0.05)
            self.finished = True

    with Coordinator() as coord:
        (looper := Longer(coord, 60)).start()
    assert looper.finished
    with pytest.raises(RuntimeError, match="once"):
        looper.start()


@pytest.mark.parametrize("failure", [RuntimeError("can't start new thread"), KeyboardInterrupt()])
def test_a_start_that_fails_leaves_nothing_to_wait_for(monkeypatch, failure):
    def refuse(thread):
        raise failure

    coord = Coordinator()
    looper = LooperThread(coord, None)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.raises(type(failure)):
        looper.start()
    coord.request_stop()
    coord.join(stop_grace_period_secs=0)
    assert coord.joined


@pytest.mark.parametrize("kind", [LooperThread, LooperTask])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"coord": None}, ValueError, "Coordinator"),
        ({"args": [1]}, ValueError, "need a 'target'"),
        ({"kwargs": {"a": 1}}, ValueError, "need a 'target'"),
        ({"timer_interval_secs": -1}, ValueError, "0 or more, or None"),
        ({"timer_interval_secs": timedelta(seconds=-1)}, ValueError, "0 or more"),
        ({"timer_interval_secs": float("nan")}, ValueError, "nan"),
        ({"timer_interval_secs": "60"}, TypeError, "'60'"),
        ({"target": 3}, TypeError, "result of calling"),
        ({"target": lambda: (yield)}, TypeError, "generator function"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(kind, changes, error, message):
    with pytest.raises(error, match=message):
        kind(**{"coord": Coordinator(), "timer_interval_secs": 1} | changes)
