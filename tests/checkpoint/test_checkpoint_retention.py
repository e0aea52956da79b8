"""What retention keeps, across restarts and in folders of release 0.1, and what readers get."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from checkpoint_support import as_released, contents, listing, restored_step, save_steps, state_at

from stepkeeper import Checkpointer, CheckpointError, DamagedCheckpointError, Run

# Release 0.1 wrote it: a Run of 5 steps with keep=None and keep_best=("loss", "min"). Step 2 is the best.
ARCHIVE = Path(__file__).parents[1] / "data" / "archive-v1"
LOSS = ("loss", "min")


def save_losses(folder, losses, **options):
    with Checkpointer(folder, **options) as checkpointer:
        for step, loss in losses.items():
            checkpointer.save(step, state_at(step), None if loss is None else {"loss": loss})
        return checkpointer.steps()


def test_an_archive_outlives_a_restart_with_a_limit(tmp_path):
    save_steps(tmp_path, 1, 2, 3, 4, keep=None)
    save_steps(tmp_path, 4, 5, 6, 7, keep=1)
    assert Checkpointer(tmp_path).steps() == [1, 2, 3, 4, 7]


def test_milestones_stay_when_the_interval_changes_or_goes(tmp_path):
    save_steps(tmp_path, *range(1, 8), keep=1, keep_every=3)
    save_steps(tmp_path, *range(8, 12), keep=1, keep_every=5)
    save_steps(tmp_path, *range(12, 17), keep=1)
    assert Checkpointer(tmp_path).steps() == [3, 6, 10, 16]


@pytest.mark.parametrize("rule", [{"keep": None}, {"keep_every": 2}, {"keep_best": LOSS}], ids=str)
def test_what_a_later_rule_took_up_stays_after_that_rule_has_gone_too(tmp_path, rule):
    save_losses(tmp_path, {2: 0.1})
    save_losses(tmp_path, {3: 0.5}, **{"keep": 1} | rule)
    assert 2 in save_losses(tmp_path, {5: 0.6, 7: 0.7, 9: 0.8}, keep=1)


def test_each_rule_keeps_its_best_and_the_last_rule_is_the_folders(tmp_path):
    save_losses(tmp_path, {1: 0.5, 2: 0.1, 3: 0.3}, keep=1, keep_best=LOSS)
    assert save_losses(tmp_path, {4: 0.2, 5: 0.4}, keep=1, keep_best=("val/loss", "min")) == [2, 5]
    assert Checkpointer(tmp_path).best_step() == 2
    assert save_losses(tmp_path, {6: 0.9, 7: 0.3}, keep=1, keep_best=["loss", "max"]) == [2, 6, 7]
    assert (Checkpointer(tmp_path).best_step(), Checkpointer(tmp_path, keep_best=LOSS).best_step()) == (6, 2)
    assert save_losses(tmp_path, {8: 0.05, 9: 0.3}, keep=1, keep_best=LOSS) == [6, 8, 9]


def test_the_best_that_is_saved_again_with_other_metrics_keeps_its_score(tmp_path):
    save_losses(tmp_path, {1: 0.1}, keep_best=LOSS)
    with Checkpointer(tmp_path, keep=1) as checkpointer:
        checkpointer.save(1, state_at(1), {"accuracy": 0.5})
        checkpointer.save(2, state_at(2))
        assert (checkpointer.steps(), checkpointer.best_step()) == ([1, 2], 1)


def test_best_step_asks_for_a_rule_that_the_folder_does_not_know(tmp_path):
    save_losses(tmp_path, {1: None})
    assert Checkpointer(tmp_path).best_step() is None
    save_losses(tmp_path, {2: 0.1, 3: 0.2})
    with pytest.raises(CheckpointError, match=r"keep_best=\('loss', 'min'\)"):
        Checkpointer(tmp_path).best_step()


def test_the_archive_and_the_best_of_release_0_1_outlive_a_restart(tmp_path):
    folder = shutil.copytree(ARCHIVE, tmp_path / "checkpoints")
    before = contents(folder)
    with Run(tmp_path, {"w": np.zeros(2)}, keep=1, save_every_steps=1) as run:
        for _ in run.steps(9):
            run.state["w"] += 1
    checkpointer, state = Checkpointer(folder), {"w": np.zeros(2)}
    assert checkpointer.steps() == [1, 2, 3, 4, 5, 9]
    assert contents(folder).items() >= before.items()
    assert (checkpointer.restore(state, checkpointer.best_step()), state["w"][0]) == (2, 2)


def test_a_checkpoint_of_release_0_1_that_is_saved_again_stays(tmp_path):
    save_steps(tmp_path, 1)
    as_released(tmp_path)
    save_steps(tmp_path, 1, 2, 3, keep=1)
    assert Checkpointer(tmp_path).steps() == [1, 3]


def test_an_old_checkpoint_that_cannot_be_read_is_kept_and_stops_no_save(tmp_path, monkeypatch):
    save_steps(tmp_path, 1, 2)
    opened = []

    def refuse(path, *args, open=os.open, **options):
        if Path(path).parts[-2:] == ("step-1", "manifest.json") and opened.append(path) is None:
            raise PermissionError(errno.EACCES, "Permission denied")
        return open(path, *args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", refuse)
        save_steps(tmp_path, 3, keep=1)
    assert opened
    assert listing(tmp_path) == ["step-1", "step-3"]


@pytest.mark.parametrize("name", ["step-2", "best"])
def test_one_checkpoints_folder_is_restored_wherever_it_is_and_never_saved_into(tmp_path, name):
    save_steps(tmp_path / "all", 1, 2, 3)
    folder = shutil.copytree(tmp_path / "all/step-2", tmp_path / name)
    before, checkpointer = contents(folder), Checkpointer(folder)
    assert (restored_step(checkpointer), checkpointer.steps(), checkpointer.best_step()) == (2, [2], 2)
    assert "model/w" in checkpointer.signature()
    with pytest.raises(CheckpointError, match=r"no checkpoint of step 3 .* it has \[2\]"):
        restored_step(checkpointer, 3)
    with pytest.raises(CheckpointError, match="is one checkpoint"):
        checkpointer.save(4, {})
    with pytest.raises(CheckpointError, match="is one checkpoint"), Run(folder):
        pass
    assert contents(folder) == before


def test_a_step_folder_that_is_gone_or_damaged_is_no_fresh_start(tmp_path):
    save_steps(tmp_path, 1, 2, 3, keep=2)
    with pytest.raises(CheckpointError, match=r"holds no checkpoint: pass .* the steps \[2, 3\]"):
        restored_step(Checkpointer(tmp_path / "step-1"))
    (tmp_path / "step-2/model.safetensors").unlink()
    with pytest.raises(DamagedCheckpointError, match=r"model\.safetensors is missing"):
        restored_step(Checkpointer(tmp_path / "step-2"))


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("call", [restored_step, Checkpointer.steps, Checkpointer.best_step])
def test_a_runs_folder_says_what_to_pass(tmp_path, steps, call):
    with Run(tmp_path) as run:
        list(run.steps(steps))
    with pytest.raises(CheckpointError, match=f"folder of a run: pass '{tmp_path}/checkpoints'"):
        call(Checkpointer(tmp_path))


@pytest.mark.parametrize("every", [0, 2.0, True, "5"])
def test_a_bad_keep_every_is_refused(tmp_path, every):
    with pytest.raises(ValueError, match="keep_every must be"):
        Checkpointer(tmp_path, keep_every=every)


def test_copies_that_lack_their_lock_or_their_manifest_are_no_fresh_start(tmp_path):
    save_steps(tmp_path / "all", 1)
    copy = shutil.copytree(tmp_path / "all/step-1", tmp_path / "copies/step-1")
    with pytest.raises(CheckpointError, match="holds checkpoints itself"), Run(copy.parent):
        pass
    (copy / "manifest.json").unlink()
    with pytest.raises(DamagedCheckpointError, match=r"manifest\.json is missing"):
        restored_step(Checkpointer(copy.rename(tmp_path / "best")))
