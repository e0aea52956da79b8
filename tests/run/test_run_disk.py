"""A disk that fails, stalls or fills while a run trains."""

import contextlib
import errno
import json
import signal
import time

import numpy as np
import pytest
from click.testing import CliRunner

from stepkeeper import Checkpointer, Preempted, Run
from stepkeeper._cli.commands import main
from stepkeeper._history import _overview as overview
from stepkeeper.checkpoint import _retry


@pytest.fixture(autouse=True)
def short_blips(monkeypatch):
    monkeypatch.setattr(_retry, "BLIP_SECS", 0.01)


def steps_in(folder):
    return Checkpointer(folder / "checkpoints").steps()


def status_of(folder):
    return json.loads(CliRunner().invoke(main, ["status", str(folder), "--json"]).stdout)


def until(condition):
    while not (value := condition()):
        time.sleep(0.01)
    return value


def new_run(folder, **options):
    return Run(folder, {"w": np.zeros(4)}, **options)


def test_training_goes_on_while_writes_fail_and_status_says_so(tmp_path, disk, caplog):
    with new_run(tmp_path, save_every_steps=2, keep=None) as run:
        run.every(lambda step: None, steps=7)
        for step in run.steps(12):
            if step == 3:
                until(lambda: steps_in(tmp_path))
                disk.error = errno.EIO
            if step == 9:
                assert "Input/output error" in until(lambda: status_of(tmp_path)["disk_trouble"])
                disk.error = None
                until(lambda: 8 in steps_in(tmp_path))
    assert steps_in(tmp_path) == [2, 8, 10, 12]
    assert (status_of(tmp_path)["disk_trouble"], status_of(tmp_path)["ending"]["kind"]) == (None, "finished")
    assert caplog.text.count("could not write") == caplog.text.count("the disk works again") == 1


@pytest.mark.parametrize("rule", [{"keep_every": 5}, {"keep_best": ("loss", "min")}], ids=str)
def test_a_later_save_never_takes_the_place_of_a_milestone_or_the_best(tmp_path, disk, rule):
    with new_run(tmp_path, save_every_steps=2, keep=1, **rule) as run:
        for step in run.steps(9):
            disk.error = errno.EIO if step < 8 else None
            run.log(loss=0.0) if step == 4 else None
    assert steps_in(tmp_path) == [5, 9]


def test_a_disk_that_stays_broken_ends_the_run_with_its_error(tmp_path, disk, impatient):
    disk.error = errno.EIO
    with pytest.raises(OSError, match="Input/output error"), new_run(tmp_path, save_every_steps=2) as run:
        list(run.steps())
    assert status_of(tmp_path)["ending"]["kind"] == "error"


def test_after_a_signal_the_last_save_outlasts_the_usual_wait(tmp_path, disk, monkeypatch):
    def pause(self, pause=_retry.Retry.pause):
        disk.error = disk.error if disk.failures < 8 else None
        return pause(self)

    monkeypatch.setattr(_retry, "WAITING_PATIENCE_SECS", 0)
    monkeypatch.setattr(_retry.Retry, "pause", pause)
    disk.error = errno.ENOSPC
    with pytest.raises(Preempted), new_run(tmp_path) as run:  # noqa: PT012
        for _ in run.steps():
            signal.raise_signal(signal.SIGTERM)
    assert steps_in(tmp_path) == [1]


@pytest.mark.parametrize("then", ["save", "train on", "leave", "give up"])
def test_a_failed_save_that_the_program_handles_is_not_raised_again(tmp_path, disk, impatient, then):
    disk.error = errno.ENOSPC
    with new_run(tmp_path) as run:
        with pytest.raises(OSError, match="No space left"):  # noqa: PT012
            for _ in run.epochs(1):
                list(run.batches(range(3)))
        disk.error = disk.error if then == "give up" else None
        if then == "save":
            run.save()
        if then == "train on":
            list(run.steps(5))
    assert steps_in(tmp_path) == {"train on": [5], "give up": []}.get(then, [3])
    assert status_of(tmp_path)["ending"]["kind"] == ("finished" if then == "train on" else "error")


def test_a_save_that_is_asked_for_after_a_failure_reports_its_own(tmp_path, disk, impatient):
    disk.error = errno.ENOSPC
    with pytest.raises(OSError, match="Input/output error"), new_run(tmp_path) as run:  # noqa: PT012
        with contextlib.suppress(OSError):
            list(run.steps(3))
        disk.error = errno.EIO
        run.save()


def test_a_write_that_fails_after_an_error_is_a_note_on_it(tmp_path, disk, impatient):
    with pytest.raises(ZeroDivisionError) as raised, new_run(tmp_path) as run:  # noqa: PT012
        run.every(lambda step: 1 / 0, steps=2)
        disk.error = errno.EIO
        list(run.steps(3))
    assert "Input/output error" in raised.value.__notes__[0]


def test_a_write_that_stalls_is_reported_and_holds_up_no_job_and_no_step(tmp_path, disk, monkeypatch, caplog):
    monkeypatch.setattr(_retry, "STALL_SECS", 0.05)
    monkeypatch.setattr(overview, "STALL_SECS", 0.05)
    ran = []
    with new_run(tmp_path, save_every_steps=2, keep=None) as run:
        run.every(ran.append, steps=3)
        disk.thawed.clear()
        for step in run.steps(8):
            if step == 7:
                until(lambda: "the write of step 2 has not ended after" in caplog.text)
                assert "the write of step 2" in until(lambda: status_of(tmp_path)["disk_trouble"])
                disk.thawed.set()
                monkeypatch.setattr(_retry, "STALL_SECS", 60)
                until(lambda: steps_in(tmp_path))
    assert (ran, steps_in(tmp_path)) == ([3, 6], [2, 8])


def test_a_disk_with_room_for_only_keep_checkpoints_is_enough(small_disk):
    with Run(small_disk, {"w": np.zeros(40_000)}, save_every_steps=1, keep=2) as run:
        list(run.steps(6))
    assert steps_in(small_disk) == [5, 6]


def test_a_failed_write_that_is_caught_inside_the_epoch_does_not_end_the_epochs(tmp_path, disk, impatient):
    disk.error = errno.EIO
    with new_run(tmp_path, save_every_steps=2) as run:
        for _ in run.epochs(3):
            try:
                list(run.batches(range(5)))
            except OSError:
                disk.error = None
    assert (run.epoch, steps_in(tmp_path)[-1]) == (3, run.step)


def test_a_run_restarts_on_a_disk_that_is_full_to_the_last_byte(small_disk):
    def train(total):
        with Run(small_disk / "run", {"w": np.zeros(25_000)}, save_every_steps=1) as run:
            for _ in run.steps(total):
                pass
            run._training.recorder._ticker.stop()
            with contextlib.suppress(OSError), (small_disk / "filler").open("ab", buffering=0) as file:
                while total == 3:
                    file.write(bytes(4096))
            return status_of(small_disk / "run")["disk_trouble"]

    assert train(3).startswith("full")
    train(4)
    assert steps_in(small_disk / "run")[-2:] == [3, 4]
