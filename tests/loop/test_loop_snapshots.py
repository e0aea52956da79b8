"""Snapshots between checkpoints, in one process and with no launcher."""

import contextlib
import random
import signal
import threading

import numpy as np
import pytest
from cli_support import command, files_of, rows_of, status_of, until
from crash_support import ENVIRONMENT, await_background, snapshot_after_step

from stepkeeper import Checkpointer, Preempted, Run, ScopedAllocatorOptions
from stepkeeper._loop import SnapshotInterval
from stepkeeper._run import _attempt
from stepkeeper.checkpoint._snapshot import Arena, _slots


def train(folder, in_step=lambda run: None, **options):
    """Returns the state and the first step. Each step changes the state before and after `in_step`."""
    random.seed(0)
    state = {"begun": np.zeros(3), "ended": np.zeros(3), "evaluated": []}
    with Run(folder, state, progress=False, **options) as run:
        first = run.step
        run.every(lambda step: state["evaluated"].append(step), steps=4, name="evaluate")
        for batch in run.batches(range(20)):
            state["begun"] += random.random() + batch
            in_step(run)
            state["ended"] += state["begun"]
            run.log(total=state["ended"][0])
    return {name: list(value) for name, value in state.items()}, first


def plan(snapshot_at=(), **actions):
    """`at_9=f` calls `f(run)` in step 9. Snapshots are of the counts `snapshot_at`."""

    def in_step(run):
        if run.step + 1 in snapshot_at:
            snapshot_after_step(run)
        actions.get(f"at_{run.step}", lambda run: None)(run)

    return in_step


def fail(run):
    raise ValueError("bad batch")


def saved_steps(folder):
    return Checkpointer(folder / "checkpoints").steps()


@pytest.mark.parametrize("step", [5, 7, 8, 10])
def test_an_error_in_a_step_costs_only_the_steps_since_the_newest_snapshot(tmp_path, step):
    expected, _ = train(tmp_path / "unbroken")
    with pytest.raises(ValueError, match="bad batch"):
        train(tmp_path / "run", plan({1, step}, at_10=fail))
    assert saved_steps(tmp_path / "run") == [step]
    assert train(tmp_path / "run") == (expected, step)
    assert rows_of(tmp_path / "run") == rows_of(tmp_path / "unbroken")
    [crash] = status_of(tmp_path / "run")["crashes"]
    assert (crash["step"], crash["lost_steps"], crash["is_exact"]) == (10, 10 - step, True)
    assert "failed with ValueError: bad batch" in command("status", tmp_path / "run").stdout


def test_they_come_by_themselves_write_nothing_and_change_nothing(tmp_path, monkeypatch):
    expected, _ = train(tmp_path / "without", snapshots=False)
    monkeypatch.setattr(SnapshotInterval, "secs", lambda self, attempt_secs: 1e-9)

    def look(run):
        await_background(run)
        assert {path.name[:5] for path in files_of(run.directory / "checkpoints")} <= {".lock", ".leas"}

    assert train(tmp_path / "with", look) == (expected, 0)
    counts = {row["name"]: row["count"] for row in status_of(tmp_path / "with")["ranks"][0]["stats"]}
    assert counts["checkpoint/snapshot"] >= 19
    assert (counts["checkpoint/write"], saved_steps(tmp_path / "with")) == (1, [20])


@pytest.mark.parametrize(
    "options", [{"snapshots": False}, {"allocator": ScopedAllocatorOptions(enable_op=["x"])}]
)
def test_a_run_that_is_told_to_keep_no_copy_keeps_none(tmp_path, monkeypatch, options):
    monkeypatch.setattr(SnapshotInterval, "secs", lambda self, attempt_secs: 1e-9)
    with pytest.raises(ValueError, match="bad batch"):
        train(tmp_path, plan(at_10=fail), **options)
    assert saved_steps(tmp_path) == []


def test_an_interval_is_refused(tmp_path):
    with pytest.raises(TypeError, match="True or False"):
        Run(tmp_path, snapshots=30)


def test_a_snapshot_from_before_the_last_save_is_not_written(tmp_path):
    with pytest.raises(ValueError, match="bad batch"):
        train(tmp_path, plan({3}, at_7=fail), save_every_steps=5)
    assert saved_steps(tmp_path) == [5]


def test_an_error_that_the_program_catches_has_it_written_too(tmp_path):
    with Run(tmp_path, {"x": np.zeros(1)}) as run, contextlib.suppress(ValueError):
        for _ in run.steps(10):
            plan({3}, at_5=fail)(run)
    assert saved_steps(tmp_path) == [3]


def test_a_held_snapshot_serves_as_one_and_its_job_is_run_again(tmp_path):
    expected, _ = train(tmp_path / "unbroken")
    with pytest.raises(ValueError, match="bad batch"):
        train(tmp_path / "run", plan(at_6=fail))
    assert train(tmp_path / "run") == (expected, 4)


def test_a_rescued_snapshot_that_has_diverged_does_not_displace_the_sound_one(tmp_path):
    def poison(run):
        run.state["begun"][0] = np.nan

    with pytest.raises(ValueError, match="bad batch"):
        train(tmp_path, plan({7}, at_5=poison, at_7=fail), save_every_steps=5, keep=1)
    assert saved_steps(tmp_path) == [5, 7]
    assert status_of(tmp_path)["diverged"]["sound_step"] == 5


def test_they_stop_and_say_so_once_the_state_outgrows_the_memory_to_spare(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(_slots, "spare_bytes", lambda: 10**6)
    state = {"buffer": None}
    with pytest.raises(ValueError, match="bad batch"), Run(tmp_path, state) as run:  # noqa: PT012
        for step in run.steps(10):
            state["buffer"] = np.zeros(10**6 if step > 3 else 1)
            plan({2, 6}, at_7=await_background, at_8=fail)(run)
            assert step != 7 or run._open.boundary.jobs.snapshots.timer is None
    assert "snapshots stop" in caplog.text
    assert "needs 8 MB more, of only 1 MB to spare" in caplog.text
    assert saved_steps(tmp_path) == [2]


def test_a_large_buffer_is_faulted_in_by_the_writer_and_the_snapshot_follows_at_once(tmp_path, monkeypatch):
    def grow_to(arena, nbytes, grow_to=Arena._grow_to):
        threads.append(threading.current_thread().name)
        grow_to(arena, nbytes)

    threads = []
    monkeypatch.setattr(Arena, "_grow_to", grow_to)
    with pytest.raises(ValueError, match="bad batch"), Run(tmp_path, {"x": np.zeros(3 * 10**6)}) as run:  # noqa: PT012
        for _ in run.steps(10):
            plan({2}, at_2=await_alert, at_6=fail)(run)
    assert (threads, saved_steps(tmp_path)) == (["stepkeeper-checkpoint"], [3])


def await_alert(run):
    await_background(run)
    run._counters.alert()  # the writer's own may come a moment after its latch


def test_a_state_that_cannot_be_stored_for_a_while_ends_the_snapshots_and_not_the_run(tmp_path, caplog):
    state = {"scratch": None}
    with Run(tmp_path, state) as run:
        for step in run.steps(10):
            state["scratch"] = threading.Lock() if step == 4 else None
            plan({5})(run)
    assert "snapshots stop" in caplog.text
    assert saved_steps(tmp_path) == [10]


def test_a_step_that_outlasts_a_signal_has_the_snapshot_written_meanwhile(tmp_path, monkeypatch):
    def outlast(run):
        signal.raise_signal(signal.SIGTERM)
        until(lambda: saved_steps(tmp_path) == [6])

    monkeypatch.setattr(_attempt, "OVERDUE_SECS", 0.01)
    with pytest.raises(Preempted):
        train(tmp_path, plan({6}, at_6=outlast))
    assert saved_steps(tmp_path) == [6, 7]


def test_a_second_ctrl_c_still_quits_without_saving(tmp_path):
    def interrupt(run):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, plan({2}, at_3=interrupt))
    assert saved_steps(tmp_path) == []


def test_the_watchdog_has_it_written(tmp_path, run_program):
    source = """
        import threading
        from crash_support import snapshot_after_step, snapshot_only_on_request
        from stepkeeper import Run

        snapshot_only_on_request()
        with Run("run", {"x": 0}, step_timeout_secs=1) as run:
            for step in run.steps(10):
                if step == 2:
                    snapshot_after_step(run)
                if step == 5:
                    threading.Event().wait()
    """
    assert run_program(source, env=ENVIRONMENT).returncode == 124
    assert saved_steps(tmp_path / "run") == [3]


def test_errors_shorten_the_interval_and_kills_that_no_snapshot_helps_with_do_not(tmp_path, run_program):
    def crashes():
        with Run(tmp_path / "run") as run:
            return run._open.boundary.jobs.snapshots.interval._earlier.crashes

    source = "import os, stepkeeper\nwith stepkeeper.Run('run'): {}"
    run_program(source.format("os._exit(9)"))
    assert crashes() == 0
    run_program(source.format("1 / 0"))
    assert crashes() == 1
