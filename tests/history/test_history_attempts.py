import contextlib
import json
import signal
import sys
import time

import numpy as np
import pytest
from cli_support import command, files_of, status_of, until, until_frozen
from hypothesis import given
from hypothesis import strategies as st

from stepkeeper import CheckpointError, Coordinator, Run, SignatureMismatchError, StepStatsCollector
from stepkeeper._history import _attempts as history
from stepkeeper._history._attempts import KILLED, Account, History
from stepkeeper._history._binned_curve import BinnedCurve
from stepkeeper._history._ledger import Ledger
from stepkeeper._history._records import AttemptRecord, Ending, TimeSplit
from stepkeeper._loop._context import StepCounters


def fail(run):
    raise ValueError("no\ngood")


@pytest.mark.parametrize(
    ("act", "kind", "detail"),
    [
        (lambda run: None, "finished", ""),
        (Run.finish, "finished", ""),
        (Run.request_stop, "requested", ""),
        (fail, "error", "ValueError: no\ngood"),
        (lambda run: signal.raise_signal(signal.SIGTERM), "signal", "SIGTERM"),
        (lambda run: signal.raise_signal(signal.SIGINT), "signal", "SIGINT"),
        (lambda run: sys.exit(3), "exit", "sys.exit(3)"),
    ],
)
def test_the_true_ending_is_recorded(tmp_path, act, kind, detail):
    with contextlib.suppress(ValueError, SystemExit, KeyboardInterrupt), Run(tmp_path) as run:
        for step in run.steps(4):
            if step == 1:
                act(run)
    status = status_of(tmp_path)
    assert (status["state"], status["ending"]) == ("ended", {"kind": kind, "detail": detail})
    assert status["step"] == run.step
    assert status["lost_steps"] == (kind in ("error", "exit"))


def test_a_stall_is_recorded_with_its_metrics_although_the_block_is_never_left(tmp_path, run_program):
    program = """
        import threading
        from stepkeeper import Run
        with Run("run", step_timeout_secs=0.5) as run:
            run.log(loss=7)
            threading.Event().wait()
    """
    assert run_program(program).returncode == 124
    status = status_of(tmp_path / "run")
    assert status["ending"]["kind"] == "stalled"
    assert status["parts"]["lost steps"] >= 0.4
    assert '"loss": 7' in (tmp_path / "run/metrics.jsonl").read_text()


def test_a_failure_to_enter_is_recorded_and_loses_no_step(tmp_path):
    with Run(tmp_path, {"w": np.zeros(2)}) as run:
        for step in run.steps(3):
            run.log(loss=step)
    metrics = (tmp_path / "metrics.jsonl").read_bytes()
    with pytest.raises(SignatureMismatchError), Run(tmp_path, {"w": np.zeros(3)}):
        pass
    status = status_of(tmp_path)
    assert status["ending"]["detail"].startswith("SignatureMismatchError")
    assert (status["step"], status["lost_steps"], len(status["attempts"])) == (3, 0, 2)
    assert (tmp_path / "metrics.jsonl").read_bytes() == metrics


def test_a_refused_second_run_touches_nothing(tmp_path, start_program):
    program = """
        import os, signal
        from stepkeeper import Run
        with Run("run") as run:
            for step in run.steps(3):
                run.log(loss=step)
            print(flush=True)
            os.kill(os.getpid(), signal.SIGSTOP)
    """
    process = start_program(program)
    process.stdout.readline()
    until_frozen(process)
    before = files_of(tmp_path / "run")
    with pytest.raises(CheckpointError, match="another run is writing"), Run(tmp_path / "run"):
        pass
    assert files_of(tmp_path / "run") == before
    assert status_of(tmp_path / "run")["state"] == "running"


def test_the_parts_are_what_the_training_thread_spent(tmp_path):
    def batches():
        for _ in range(4):
            time.sleep(0.02)
            yield 0

    coord = Coordinator()
    coord.stats.series("step").record(1, 10**12)  # from before the run
    with Run(progress=False):  # the first in a process counts the time before it as start-up
        start = time.monotonic()
    with Run(tmp_path, coord=coord) as run:
        run.every(lambda step: time.sleep(0.03), steps=2, name="test")
        time.sleep(0.05)
        for _ in run.batches(batches()):
            with run.span("inner"):
                time.sleep(0.01)
    status, total = status_of(tmp_path), {row.name: row.total_secs for row in run.stats.summary()}
    parts = status["parts"]
    assert parts["training"] == pytest.approx(total["step"] - 1000, abs=1e-6)
    assert parts["waiting for data"] == pytest.approx(total["data"])
    assert parts["job test"] == pytest.approx(total["test"])
    assert parts["checkpoint stalls"] == pytest.approx(total["checkpoint"] + total["checkpoint/hold"])
    assert parts["start-up"] >= 0.05
    assert sum(parts.values()) == pytest.approx(status["attempts"][0]["wall_secs"])
    assert 0.23 < status["wall_secs"] < time.monotonic() - start


def attempt(number, started, first_step, now, saves=(), ending=KILLED):
    def mark(step, secs):
        return TimeSplit(step, secs, {"start-up": 10, "training": (secs - 10) / 2, "job x": (secs - 10) / 4})

    saves = [mark(*save) for save in saves]
    return AttemptRecord(number, "t", "host", 1, 1, started, mark(*now), first_step, saves, ending)


def test_time_past_the_checkpoint_that_the_run_went_on_from_is_lost():
    attempts = [
        attempt(1, 0, 0, (150, 100), saves=[(100, 50)]),
        attempt(2, 130, 100, (120, 30)),
        attempt(3, 160, 100, (200, 50), saves=[(200, 50)], ending=Ending("finished")),
    ]
    first, second, third = History(attempts, Account()).accounts(200)
    assert first.parts == {"start-up": 10, "training": 20, "job x": 10, "other": 10, "lost steps": 50}
    assert (second.parts["start-up"], second.parts["lost steps"], second.secs) == (10, 20, 30)
    assert third.parts == {"start-up": 10, "training": 20, "job x": 10, "other": 10}
    assert [(each.lost_steps, each.idle_secs) for each in (first, second, third)] == [
        (50, 30),
        (20, 0),
        (0, 0),
    ]

    rewound = History([*attempts, attempt(4, 300, 50, (50, 10))], Account()).accounts(None)
    assert [each.parts.get("lost steps") for each in rewound] == [70, 20, 40, None]
    assert sum(each.lost_steps for each in rewound) == 100 + 20 + 100


def test_the_history_is_bounded_and_its_totals_stay_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "MAX_ATTEMPTS", 3)
    wall_secs = 0
    for _ in range(8):
        with contextlib.suppress(ValueError), Run(tmp_path, save_every_steps=2) as run:
            for count, _ in enumerate(run.steps()):
                if count == 3:
                    fail(run)
        wall_secs += status_of(tmp_path)["attempts"][-1]["wall_secs"]
    status = status_of(tmp_path)
    assert [each["number"] for each in status["attempts"]] == [5, 6, 7, 8]
    assert (status["lost_steps"], status["wall_secs"]) == (8, pytest.approx(wall_secs))
    assert len(list(tmp_path.glob("stats/attempt-*"))) == 3


def test_a_damaged_record_stops_no_run_and_a_later_format_is_refused(tmp_path):
    for total in (1, 2, 3):
        with Run(tmp_path) as run:
            list(run.steps(total))
        if total == 2:
            (tmp_path / "stats/history.json").write_text("[1")
            assert "history.json' is damaged" in command("status", tmp_path).stdout
    assert [each["last_step"] for each in status_of(tmp_path)["attempts"]] == [1, 2, 3]
    (tmp_path / "stats/history.json").write_text(json.dumps({"format": "stepkeeper-run", "version": 2}))
    assert "upgrade stepkeeper" in command("status", tmp_path).stderr
    with pytest.raises(ValueError, match="upgrade stepkeeper"), Run(tmp_path):
        pass


def test_stats_are_written_while_a_step_is_still_under_way(tmp_path):
    with Run(tmp_path) as run:
        for step in run.steps(4):
            if step == 3:
                until(lambda: status_of(tmp_path)["step"] == 3)
                until(lambda: command("trace", tmp_path, "-o", tmp_path / "t.json").exit_code == 0)
                assert status_of(tmp_path)["state"] == "running"


@given(st.lists(st.lists(st.tuples(st.integers(0, 10**9), st.floats(width=32)), max_size=9), max_size=5))
def test_an_envelope_keeps_the_extremes_of_every_range(chunks):
    envelope, ranges = BinnedCurve(8), {}
    for chunk in chunks:
        envelope.add(np.array([step for step, _ in chunk]), np.array([value for _, value in chunk]))
    for step, value in (point for chunk in chunks for point in chunk if np.isfinite(point[1])):
        ranges.setdefault(step // envelope.width, []).append(value)
    _, _, low, high = BinnedCurve.from_json(json.loads(json.dumps(envelope.to_json()))).points()
    assert list(zip(low, high, strict=True)) == [(min(each), max(each)) for _, each in sorted(ranges.items())]


@pytest.mark.parametrize("capacity", [0, 7, 1000])
def test_a_slow_step_shows_even_if_its_record_was_dropped(capacity):
    stats = StepStatsCollector(capacity)
    ledger = Ledger(stats, StepCounters(), 0)
    for step in range(200):
        stats.series("step").record(1, 1 + (10**9 if step == 120 else 1000))
        if step % 50 == 49:
            ledger.split()
    steps, mean, _, high = ledger.step_times.points()
    assert (len(steps), high.max(), mean.sum()) == (200, 1, pytest.approx(1 + 199e-6))
    assert abs(steps[high.argmax()] - 120) <= (0 if capacity == 1000 else 25)


@pytest.mark.parametrize(
    ("act", "kind", "status"),
    [
        ("pass", "finished", 143),
        ("1 / 0", "error", 1),
        ("signal.raise_signal(signal.SIGHUP)", "signal", 129),
    ],
)
def test_a_sigterm_while_the_ending_is_written_loses_nothing(tmp_path, run_program, act, kind, status):
    source = f"""
        import atexit, signal, sys
        from stepkeeper import Run
        from stepkeeper._run._attempt import Attempt

        def record(*args, record=Attempt._record_ending, **options):
            signal.raise_signal(signal.SIGTERM)  # as torchrun does, once another rank has exited
            record(*args, **options)

        Attempt._record_ending = record
        atexit.register(lambda: print(signal.getsignal(signal.SIGTERM) is signal.SIG_DFL))
        with Run(sys.argv[1]) as run:
            for step in run.steps(2):
                {act}
    """
    result = run_program(source, str(tmp_path))
    assert (result.returncode, result.stdout) == (status, "True\n"), result.stderr
    assert status_of(tmp_path)["ending"]["kind"] == kind
