import itertools
import sys
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepkeeper.stats import NodeExecStats, StepStatsCollector, _collector, _series, _threads, load, save
from stepkeeper.stats._series import BACKLOG, Laps


def counts(stats):
    return {row.name: row.count for row in stats.summary()}


def durations(stats):
    return [node.all_end_rel_nanos for node in stats.device_step_stats().node_stats]


def test_a_record_has_wall_clock_times_its_thread_and_its_details():
    stats = StepStatsCollector()
    series = stats.series("save")
    series.allocator = "packed"
    now, wall = time.monotonic_ns(), time.time_ns()
    series.record(now, now + 5_000_000, due=now - 7000, failed=True, missed=2, nbytes=64, peak_bytes=96)
    device = stats.device_step_stats()
    [node] = device.node_stats
    start = node.all_start_nanos
    assert abs(start - wall) < 30e9
    memory = {"total_bytes": 64, "live_bytes": 64, "allocator_bytes_in_use": 64, "peak_bytes": 96}
    assert node == NodeExecStats(
        node_name="save",
        timeline_label="save = save(error, missed=2)",
        thread_id=threading.get_native_id(),
        all_start_nanos=start,
        all_start_micros=start // 1000,
        op_end_rel_nanos=5_000_000,
        op_end_rel_micros=5000,
        all_end_rel_nanos=5_000_000,
        all_end_rel_micros=5000,
        scheduled_nanos=start - 7000,
        scheduled_micros=start // 1000 - 7,
        memory=[{"allocator_name": "packed", **memory}],
    )
    assert device.thread_names == {node.thread_id: threading.current_thread().name}
    assert stats.summary()[0][:6] == ("/device:CPU:0", "save", 1, 1, 2, 0.005)


@given(st.integers(0, 12), st.lists(st.lists(st.integers(0, 2**50), max_size=20), min_size=1, max_size=8))
def test_the_newest_records_are_kept_and_totals_stay_exact(capacity, bursts):
    stats, starts = StepStatsCollector(capacity), itertools.count(1, 2**51)
    series, everything = stats.series("x"), []
    for burst in bursts:
        for duration, start in zip(burst, starts, strict=False):
            series.record(start, start + duration)
        everything += burst
        assert durations(stats) == (everything[-capacity:] if capacity else [])
    assert (series.count, series.totals.total_ns) == (len(everything), sum(everything))
    assert series.totals.max_ns == max(everything, default=0)
    if 0 < capacity < len(everything):
        labels = [node.timeline_label for node in stats.device_step_stats().node_stats]
        assert labels == [f"x = x(dropped={len(everything) - capacity})"] + ["x = x()"] * (capacity - 1)


@pytest.mark.parametrize("median_ns", [300, 1e6, 1e12])
@pytest.mark.parametrize("size", [1, 7, 20_000])
def test_percentiles_cover_the_whole_run_to_within_two_percent(median_ns, size):
    stats = StepStatsCollector(capacity=3)
    samples = np.sort(np.random.default_rng(size).lognormal(np.log(median_ns), 1.5, size)).astype(np.int64)
    series = stats.series("x")
    for duration in samples.tolist():
        series.record(1, 1 + duration)
    [row] = stats.summary()
    exact = np.quantile(samples, [0.5, 0.99], method="inverted_cdf")
    assert [row.p50_secs * 1e9, row.p99_secs * 1e9] == pytest.approx(exact, rel=0.02)


def test_a_busy_name_never_evicts_a_rare_one():
    stats = StepStatsCollector(capacity=5)
    for name in ["rare"] + ["busy"] * BACKLOG:
        with stats.span(name):
            pass
    assert [node.node_name for node in stats.device_step_stats().node_stats] == ["rare"] + ["busy"] * 5
    assert counts(stats) == {"rare": 1, "busy": BACKLOG}


def test_reading_while_threads_record_is_consistent_and_loses_no_count(request):
    stats, each = StepStatsCollector(capacity=50), 20_000
    interval = sys.getswitchinterval()
    request.addfinalizer(lambda: sys.setswitchinterval(interval))
    sys.setswitchinterval(1e-5)
    shared = stats.span("mixed")

    def work():
        laps, series = Laps(stats.series("mixed")), stats.series("fixed")
        laps.restart()
        for _ in range(each):
            with stats.span("mixed"), shared:
                series.record(10, 17, missed=2)
            laps.marks.append(time.monotonic_ns())
        laps.close()

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    seen = 0
    while any(thread.is_alive() for thread in threads):
        for row in stats.summary():
            if row.name == "fixed":
                assert row.count >= seen
                assert (round(row.total_secs * 1e9), row.missed) == (7 * row.count, 2 * row.count)
                seen = row.count
        assert all(0 <= duration < 120e9 for duration in durations(stats))
    assert counts(stats) == {"mixed": 9 * each, "fixed": 3 * each}
    assert not shared.overlaps


def test_ctrl_c_at_any_line_of_a_fold_neither_loses_nor_repeats_a_record():
    def interrupted(series, line):
        lines = itertools.count()

        def trace(frame, event, _):
            # Python never delivers a signal in the middle of the `finally` of `fold` itself.
            if event == "line" and frame.f_code.co_name != "fold" and next(lines) == line:
                raise KeyboardInterrupt
            return trace if frame.f_code.co_filename == _series.__file__ else None

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            series.fold()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(previous)

    for line in itertools.count():
        stats = StepStatsCollector(capacity=3)
        series = stats.series("x")
        series.record(10, 11)
        series.fold()
        series.record(20, 22)
        series.spans += (30, 33, 1)
        Laps(series).marks += (-40, 44)
        if not interrupted(series, line):
            break
        assert (durations(stats), series.count, series.totals.total_ns) == ([2, 3, 4], 4, 10)
    assert line > 30


def test_laps_are_back_to_back_and_leave_out_the_gap_before_a_restart(monkeypatch):
    monkeypatch.setattr(_series, "monotonic_ns", iter([100, 500, 900, 1000]).__next__)
    stats = StepStatsCollector()
    laps = Laps(stats.series("tick"))
    laps.restart()
    laps.marks += (101, 103)
    assert durations(stats) == [1, 2]
    laps.restart()
    assert durations(stats) == [1, 2]
    laps.marks.append(504)
    laps.restart()
    laps.end(failed=True)
    laps.close()
    assert durations(stats) == [1, 2, 4, 100]
    assert stats.summary()[0].errors == 1
    assert not laps.series.laps


@pytest.mark.parametrize("capacity", [0, 1])
def test_a_threads_last_end_outlives_its_records(capacity):
    stats = StepStatsCollector(capacity)
    for thread, end in [(7, 20), (8, 30), (7, 40), (8, 50)]:
        stats.series("x").record(10, end, thread=thread)
    stats.clear()
    assert [stats.last_end_ns(thread) for thread in (7, 8, 9)] == [40, 50, 0]


def test_names_and_devices_past_the_limit_share_a_row(monkeypatch):
    monkeypatch.setattr(_collector, "MAX_NAMES", 3)
    stats = StepStatsCollector()
    for index in [*range(100), 0]:
        with stats.span(f"name {index}"):
            pass
    assert counts(stats) == {"name 0": 2, "name 1": 1, "name 2": 1, "(other)": 97}
    for index in range(100):
        with stats.span("x", f"device {index}"):
            pass
    assert len(stats.summary()) == 7
    assert sum(row.count for row in stats.summary()) == 201


def test_only_the_newest_ended_threads_keep_their_names(monkeypatch):
    monkeypatch.setattr(_threads, "MAX_THREAD_NAMES", 3)
    stats = StepStatsCollector()
    for index in range(10):
        thread = threading.Thread(target=stats.span("x")(lambda: None), name=f"worker {index}")
        thread.start()
        thread.join()
    device = stats.device_step_stats()
    names = [device.thread_names[node.thread_id] for node in device.node_stats]
    assert names[-3:] == ["worker 7", "worker 8", "worker 9"]
    assert names[1] == f"thread {device.node_stats[1].thread_id}"


def test_torchs_spelling_of_a_device_is_the_same_device():
    stats = StepStatsCollector()
    for device in ["cpu", "/device:CPU:0", "cuda", "cuda:0", "cuda:1", "cuda:1"]:
        with stats.span("x", device):
            pass
    assert stats.devices() == ["/device:CPU:0", "/device:GPU:0", "/device:GPU:1"]
    assert [len(device.node_stats) for device in stats.step_stats().dev_stats] == [2, 2, 2]
    assert stats.device_step_stats("cuda:1") == stats.step_stats().dev_stats[2]
    assert not stats.device_step_stats("cuda:2").node_stats


class Unprintable:
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("", ""),
        ("\n\x1b[2J\x00", "\n\x1b[2J\x00"),
        ("bad \udc80", "bad \\udc80"),
        ("训练" * 400, "训练" * 250),
        (None, "None"),
        ([1], "[1]"),
        (Unprintable(), "Unprintable"),
    ],
    ids=range(7),
)
def test_any_name_is_recorded_saved_and_shown_on_one_line(name, stored, tmp_path):
    stats = StepStatsCollector()
    for _ in range(2):
        with stats.span(name, device=name):
            pass
    assert counts(stats) == {stored: 2}
    assert [line.isprintable() for line in str(stats.summary()).split("\n")] == [True, True]
    for file in (tmp_path / "x.binpb", tmp_path / "x.pbtxt"):
        save(stats.step_stats(), file)
        assert load(file) == stats.step_stats()


def test_the_summary_prints_as_a_table_with_the_largest_total_first():
    stats = StepStatsCollector()
    stats.series("quick").record(0, 1500)
    stats.series("slow").record(0, 90 * 10**9, missed=1200)
    header, slow, quick = (line.split() for line in str(stats.summary()).splitlines())
    assert header[:6] == ["device", "name", "count", "errors", "missed", "total"]
    assert slow[1:7] == ["slow", "1", "0", "1,200", "1.5", "min"]
    assert quick[1:7] == ["quick", "1", "0", "0", "1.5", "us"]


def test_clear_forgets_records_but_not_an_open_span():
    stats = StepStatsCollector()
    with stats.span("open"):
        with stats.span("ended"):
            pass
        stats.clear()
        assert (stats.devices(), stats.summary()) == ([], [])
    assert counts(stats) == {"open": 1}


@pytest.mark.parametrize("capacity", [-1, 2.5, None])
def test_a_bad_capacity_is_refused(capacity):
    with pytest.raises(ValueError, match=f"capacity.*{capacity}"):
        StepStatsCollector(capacity)


def test_a_child_forked_during_a_read_records_under_its_own_thread_id(run_program):
    result = run_program("""
        import os, signal, threading
        from stepkeeper import StepStatsCollector

        stats = StepStatsCollector(capacity=10)

        def record_and_read():
            while True:
                with stats.span("parent"):
                    stats.summary()

        with stats.span("parent"):
            threading.Thread(target=record_and_read, daemon=True).start()
        for _ in range(10):
            if not (pid := os.fork()):
                signal.alarm(60)
                with stats.span("child", "child"):
                    pass
                [node] = stats.device_step_stats("child").node_stats
                os._exit(node.thread_id != threading.get_native_id())
            assert os.waitpid(pid, 0)[1] == 0
    """)
    assert result.returncode == 0, result.stderr


def test_a_signal_handler_may_record_and_read_while_its_thread_does(run_program):
    result = run_program("""
        import signal
        from stepkeeper import StepStatsCollector

        stats, handled, looped = StepStatsCollector(capacity=10), [], 0

        def handler(*_):
            with stats.span("x"):
                stats.step_stats()
            handled.append(True)
            if len(handled) < 300:
                signal.setitimer(signal.ITIMER_REAL, 0.0003)

        signal.signal(signal.SIGALRM, handler)
        handler()
        while len(handled) < 300:
            with stats.span("x"):
                stats.summary()
            looped += 1
        assert stats.summary()[0].count == looped + 300
    """)
    assert result.returncode == 0, result.stderr


def test_records_of_one_instant_come_in_the_order_of_their_names_first_use():
    stats = StepStatsCollector()
    for name, start in [("often", 1), ("rare", 1), ("often", 5)]:
        stats.series(name).record(start, start + 1)
    assert [node.node_name for node in stats.device_step_stats().node_stats] == ["often", "rare", "often"]
