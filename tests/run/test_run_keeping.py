"""What a run keeps: milestones, the best, the last sound checkpoint, and a rewind that is obeyed once."""

import json
import math
import shutil
import time

import numpy as np
import pytest
from click.testing import CliRunner

from stepkeeper import Checkpointer, CheckpointError, Run
from stepkeeper._cli.commands import main


def steps_in(folder):
    return Checkpointer(folder / "checkpoints").steps()


def command(*args):
    return CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False).stdout


def train(folder, total, nan_at=None, **options):
    """Returns the step that it began at. The loss is of the weights before the update, as usual."""
    weights = np.ones(2)
    with Run(folder, {"w": weights}, **options) as run:
        first = run.step
        for step in run.steps(total):
            run.log(loss=weights[0])
            weights *= math.nan if step == nan_at else 0.9
    return first


def test_keep_every_saves_its_steps_by_itself(tmp_path):
    train(tmp_path, 11, keep=1, keep_every=4, save_every_steps=3)
    train(tmp_path, 13, keep=1)
    assert steps_in(tmp_path) == [4, 8, 13]


def test_a_diverged_run_keeps_its_way_back_and_says_so_everywhere(tmp_path, caplog):
    train(tmp_path, 20, nan_at=5, keep=2, keep_best=("loss", "min"), save_every_steps=2)
    assert steps_in(tmp_path) == [5, 18, 20]
    advice = "holds NaN, which it did not at step 5. That checkpoint is kept: go back to it with resume=5"
    assert caplog.text.count(advice) == 1
    status = json.loads(command("status", tmp_path, "--json"))
    assert status["diverged"] == {"array": "w", "value": "NaN", "since": 6, "sound_step": 5}
    assert "5 (best), 18 (diverged), 20 (diverged)" in command("status", tmp_path)
    command("report", tmp_path, "-o", tmp_path / "report.html")
    assert advice in (tmp_path / "report.html").read_text()

    train(tmp_path, 21)
    assert caplog.text.count(advice) == 2
    assert train(tmp_path, 8, resume=5, keep_best=("loss", "min")) == 5
    status = json.loads(command("status", tmp_path, "--json"))
    assert (status["diverged"], status["best_step"]) == (None, 8)


def test_a_value_that_came_with_nan_weights_does_not_raise_the_bar(tmp_path):
    weights = np.ones(2)
    with Run(tmp_path, {"w": weights}, keep=1, keep_best=("loss", "min")) as run:
        for step in run.steps(5):
            run._training.saver.wait()
            weights[:], loss = [(1, 0.5), (math.nan, 0.1), (1, 0.3), (1, 0.4), (1, 0.6)][step]
            run.log(loss=loss)
    assert (steps_in(tmp_path), Checkpointer(tmp_path / "checkpoints").best_step()) == ([3, 5], 3)


def test_a_rewind_that_is_left_in_the_script_is_obeyed_once(tmp_path, caplog):
    train(tmp_path, 10, save_every_steps=2)
    assert [train(tmp_path, total, save_every_steps=2, resume=8) for total in (9, 20, 22)] == [8, 9, 20]
    assert f"delete {tmp_path}/checkpoints/rewound-to-8" in caplog.text
    assert [path.name for path in tmp_path.glob("checkpoints/rewound-step-*")] == ["rewound-step-10"]


def test_a_rewind_is_obeyed_again_once_it_was_taken_out_or_changed(tmp_path):
    train(tmp_path, 4, save_every_steps=1, keep=None)
    starts = [train(tmp_path, 6, keep=None, resume=resume) for resume in (3, 3, 2, 2, True, 2)]
    assert starts == [3, 6, 2, 6, 6, 2]


def test_a_run_whose_folder_was_made_anew_writes_nothing_into_it_and_ends(tmp_path):
    def files():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    folder = tmp_path / "run"
    train(tmp_path / "new", 3)
    (tmp_path / "new/requests/stop.v1.another.1").touch()
    with pytest.raises(CheckpointError, match="made anew, or taken over"), Run(folder) as run:  # noqa: PT012
        for step in run.steps():
            run.log(old=step)
            time.sleep(0.01)
            if step == 3:
                run._training.recorder._ticker.stop()  # it might be just past its check of the lease
                shutil.rmtree(folder)
                shutil.copytree(tmp_path / "new", folder)
                before = files()
            if step >= 3:
                run._training.recorder._keep_current()
    assert files() == before


def test_the_way_back_from_a_second_divergence_names_the_rewind_that_was_obeyed(tmp_path, caplog):
    train(tmp_path, 8, nan_at=4, save_every_steps=2)
    train(tmp_path, 8, nan_at=4, save_every_steps=2, resume=4)
    advice = f"resume=4, after deleting {tmp_path}/checkpoints/rewound-to-4"
    assert advice in caplog.text
    assert advice in command("status", tmp_path)
