import contextlib
import errno
import fcntl
import json
import socket
import time

import pytest
from cli_support import command, status_of, until

from stepkeeper import Run, StepStatsCollector, stats
from stepkeeper._history import _overview as overview
from stepkeeper._history._folder import RunFolder, write_json
from stepkeeper._history._records import AttemptRecord, RankRecord, TimeSplit


def skip_ahead(monkeypatch, secs):
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + secs)


def test_a_run_killed_on_another_machine_shows_its_lost_steps(tmp_path, run_program, monkeypatch):
    program = """
        import os
        from stepkeeper import Run
        with Run("run", save_every_steps=10) as run:
            for step in run.steps():
                if step == 17:
                    run._training.saver.wait()
                    run._training.recorder._journal.write_totals()
                    os.kill(os.getpid(), 9)
    """
    run_program(program)
    here = status_of(tmp_path / "run")
    monkeypatch.setattr(socket, "gethostname", lambda: "login")
    skip_ahead(monkeypatch, 1000)
    there = status_of(tmp_path / "run")
    assert [(each["state"], each["lost_steps"]) for each in (here, there)] == [("killed", 7), ("silent", 7)]
    assert "at least step 17" in command("status", tmp_path / "run").stdout


def test_a_run_is_alive_after_a_suspend(tmp_path, monkeypatch):
    with Run(tmp_path) as run:
        skip_ahead(monkeypatch, 600)
        run._training.recorder._journal.write_totals()
        assert status_of(tmp_path)["state"] == "running"


@pytest.mark.parametrize("error", [None, OSError(errno.ENOLCK, "No locks available")], ids=repr)
def test_a_run_is_alive_although_its_lock_cannot_be_seen(tmp_path, monkeypatch, error):
    def flock(*_):
        if error:
            raise error

    with Run(tmp_path), monkeypatch.context() as patch:
        patch.setattr(fcntl, "flock", flock)
        assert status_of(tmp_path)["state"] == "running"
        # In another container of the same host name, its pid means nothing.
        patch.setattr(overview, "pid_space", lambda: "another")
        patch.setattr(overview, "process_exists", lambda pid: False)
        assert status_of(tmp_path)["state"] == "running"


def test_a_hung_run_says_so_and_shows_a_stop_that_it_cannot_obey(tmp_path, monkeypatch):
    with contextlib.suppress(SystemExit), Run(tmp_path) as run:
        for step in run.steps(100):
            if step == 3:
                until(lambda: "left" in command("status", tmp_path).stdout)
                monkeypatch.setattr(overview, "_OVERDUE_SECS", 0.1)
                until(lambda: status_of(tmp_path)["overdue_secs"])
                command("stop", tmp_path)
                assert status_of(tmp_path)["stopping"] == "asked by `stepkeeper stop`"
                until(lambda: json.loads(RunFolder(tmp_path).totals(1, 0).read_text())["stopping"])
                text = command("status", tmp_path).stdout
    assert "step 3/100, no step has ended for" in text
    assert "left" not in text
    assert "stepkeeper stop" in text
    assert (status_of(tmp_path)["overdue_secs"], status_of(tmp_path)["stopping"]) == (None, None)


def test_an_error_of_several_lines_reads_as_one(tmp_path):
    with contextlib.suppress(ValueError), Run(tmp_path):
        raise ValueError("does not fit:\n  w")
    assert "failed with ValueError: does not fit: w;" in command("status", tmp_path).stdout


@pytest.mark.parametrize("capacity", [5, 1000])
@pytest.mark.parametrize(("extra_ms", "slowest"), [(0, None), (10, 0)])
def test_ranks_last_heard_at_different_steps_are_compared_fairly(tmp_path, capacity, extra_ms, slowest):
    """Both wait 8 s for their first batch, which weighs more on the rank that has reported fewer steps."""
    folder = RunFolder(tmp_path)
    folder.attempt(1).mkdir(parents=True)
    for rank, steps in enumerate([400, 150]):
        collector, now = StepStatsCollector(capacity), 1
        for step in range(steps):
            wait = (8000 * (step == 0) + 1 + extra_ms * (rank == 0)) * 10**6
            end = now + (8000 * (step == 0) + 21 + extra_ms) * 10**6
            collector.series("data").record(now, now + wait)
            collector.series("step").record(now + wait, now := end)
        mark = TimeSplit(steps, now / 1e9, {"training": now / 1e9})
        attempt = AttemptRecord(1, "t", "host", 1, 2, time.time(), mark, first_step=0)
        record = RankRecord(attempt, rows=collector.summary(), on_training_thread=["data", "step"])
        write_json(folder.totals(1, rank), record.to_json())
        stats.save(collector.step_stats(), folder.records(1, rank))
    assert status_of(tmp_path)["slowest"]["rank"] == slowest
