"""After one rank has failed, each writes its part of the newest snapshot, under real torchrun."""

import sys

import pytest
from cli_support import command, status_of
from ranks_launcher import Launch, train

from stepkeeper import Checkpointer

OPTIONS = {"epochs": 4, "snapshot_at": 13}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    def bits(parallel):
        return [
            each["bits"] for each in train(tmp_path_factory.mktemp(parallel), parallel=parallel, **OPTIONS)
        ]

    return {parallel: bits(parallel) for parallel in ("ddp", "fsdp")}


def fail(folder, what, **options):
    """Rank 1 fails in step 19. Returns the step that was rescued."""
    with Launch(folder, fault=[1, "step", 19, what], **OPTIONS, **options) as launch:
        launch.wait()
    assert launch.events("struck"), launch.output
    return status_of(folder / "run")["rescued_step"]


def resume(folder, **options):
    with Launch(folder, **OPTIONS, **options) as launch:
        endings = launch.wait()
    [step] = {each["step"] for each in launch.events("started")}
    assert not list(folder.glob("run/checkpoints/rescue-*"))
    return step, [each.get("bits") for each in endings], launch.output


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_the_next_attempt_goes_on_from_the_parts(tmp_path, unbroken, parallel):
    step = fail(tmp_path, "raise", parallel=parallel)
    assert 13 < step <= 19
    assert f"step {step}, which the next attempt commits" in command("status", tmp_path / "run").stdout
    assert status_of(tmp_path / "run")["lost_steps"] == 19 - step
    assert resume(tmp_path, parallel=parallel)[:2] == (step, unbroken[parallel])
    assert command("inspect", "--verify", tmp_path / "run").exit_code == 0


def test_they_make_an_ordinary_checkpoint_which_fits_other_ranks(tmp_path):
    step = fail(tmp_path, "raise")
    resumed_at, _, output = resume(tmp_path, ranks=1)
    assert resumed_at == step
    assert f"rescued step {step} from the parts" in output
    assert "['own'] differed by rank" in output
    assert (tmp_path / f"run/checkpoints/step-{step}/model.safetensors").exists()


@pytest.mark.parametrize("missing", ["*-1.json", "*/model.safetensors"])
def test_a_set_that_is_not_complete_is_not_used(tmp_path, unbroken, missing):
    step = fail(tmp_path, "raise", run={"save_every_steps": 12})
    [file] = tmp_path.glob(f"run/checkpoints/rescue-*/{missing}")
    file.unlink()
    resumed_at, bits, output = resume(tmp_path)
    assert (resumed_at, bits) == (12, unbroken["ddp"])
    assert f"step {step} could not be rescued" in output


def test_a_rewind_is_not_undone_by_them_and_deletes_nothing(tmp_path):
    step = fail(tmp_path, "raise", run={"keep": 6}, saves_at=[3, 6, 9, 12])
    with Checkpointer(tmp_path / "run/checkpoints") as checkpoints:
        checkpoints.rewind(6)
        assert checkpoints.steps() == [3, 6]
    assert (tmp_path / f"run/checkpoints/rewound-step-{step}").exists()
    assert resume(tmp_path)[0] == 6


@pytest.mark.skipif(sys.platform != "linux", reason="the launcher needs Linux")
def test_a_killed_ranks_launcher_writes_its_part_and_torchrun_starts_all_again(tmp_path, unbroken):
    with Launch(tmp_path, fault=[1, "step", 19, "SIGKILL"], restarts=1, launched=True, **OPTIONS) as launch:
        endings = launch.wait()
    first, second = (each["step"] for each in launch.events("started") if each["rank"] == 1)
    assert first == 0, launch.output
    assert 13 < second <= 19, launch.output
    assert [each["bits"] for each in endings if not each["error"]] == unbroken["ddp"]
    assert "starting it again" not in launch.output
