import json
import os
import signal
import time
from pathlib import Path

import pytest
from ranks_launcher import RANKS, Launch, train
from warm_support import extended

from stepkeeper import Checkpointer
from stepkeeper._cli.check import Check, Outcome

torch = pytest.importorskip("torch")

STEPS = 18
PREEMPTED = "Preempted: SIGTERM (status 143)"
IMPATIENT = {"STEPKEEPER_RANK_TIMEOUT_SECS": "5"}


def bits(endings):
    return [each["bits"] for each in endings]


def checkpoints(folder):
    return Checkpointer(folder / "run" / "checkpoints")


def failing(folder, **options):
    with Launch(folder, **options) as launch:
        return launch.wait(), launch.output


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    results = {}

    def get(parallel):
        if parallel not in results:
            results[parallel] = bits(train(tmp_path_factory.mktemp(parallel), parallel=parallel))
        return results[parallel]

    return get


def test_sharded_gradients_that_wait_and_the_start_of_the_epoch_come_back(tmp_path):
    options, stopped = {"parallel": "fsdp", "accumulate": 3}, tmp_path / "stopped"
    for step in (4, 9):  # in the first epoch, which began with no moments, and in the second
        failing(stopped, fault=[1, "step", step, "SIGTERM"], **options)
        (stopped / "struck").unlink()
    assert checkpoints(stopped).steps() == [5, 10]
    assert bits(train(stopped, **options)) == bits(train(tmp_path / "unbroken", **options))


ACCELERATE = """
import torch
from accelerate import Accelerator
from stepkeeper import Run

torch.manual_seed(0)
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
loader = torch.utils.data.DataLoader(torch.randn(15, 2), 2, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
with Run("unused", {"model": model, "optimizer": optimizer}) as run:
    for epoch in run.epochs(2):
        for batch in run.batches(loader):
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).square().mean())
                optimizer.step()
                optimizer.zero_grad()
"""


def test_check_proves_accelerate_exact_on_two_processes_also_in_mid_accumulation(tmp_path):
    pytest.importorskip("accelerate")
    (script := tmp_path / "train.py").write_text(ACCELERATE)
    template = extended(RANKS, "accelerate", "datasets")  # which accelerate looks into

    def program(variables):
        with Launch(tmp_path, script=[script], environment=variables, template=template) as launch:
            launch.wait()
        return Outcome(launch.launchers[0].returncode, launch.output)

    verdict = Check(program, 8, tmp_path, say=print).verdict()
    assert (verdict.result, verdict.steps, len(verdict.stops), verdict.warning) == ("exact", 8, 4, [])


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_a_signal_on_one_rank_stops_all_on_one_step_and_the_run_ends_on_the_same_bits(
    tmp_path, uninterrupted, parallel
):
    endings, output = failing(tmp_path, parallel=parallel, fault=[1, "step", 7, "SIGTERM"])
    assert [each["error"] for each in endings] == [PREEMPTED] * 2, output
    assert endings[0]["step"] == endings[1]["step"] == checkpoints(tmp_path).steps()[-1]
    resumed = bits(train(tmp_path, parallel=parallel))
    assert resumed == uninterrupted(parallel)
    assert resumed[0]["own"] != resumed[1]["own"]
    assert resumed[0]["evaluated"] == [5, 10, 15]


def test_a_signal_to_one_of_two_launchers_stops_both_nodes(tmp_path, uninterrupted):
    with Launch(tmp_path, nodes=2, plain=True, pause=0.2) as launch:
        launch.wait_for("started")
        launch.launchers[1].terminate()
        endings = launch.wait()
    assert [each["error"] for each in endings] == [PREEMPTED] * 2, launch.output
    assert endings[0]["step"] == endings[1]["step"] < STEPS
    assert bits(train(tmp_path)) == uninterrupted("ddp")


def test_a_stop_posted_in_the_last_step_does_not_hang(tmp_path):
    endings = train(tmp_path, fault=[1, "step", STEPS - 1, "request_stop"])
    assert [each["step"] for each in endings] == [STEPS] * 2


def test_a_save_on_one_rank_and_a_best_value_on_another_are_saved_by_all(tmp_path):
    train(
        tmp_path, fault=[1, "step", 0, "save"], run={"keep": None, "keep_best": ["score", "max"]}, pause=0.01
    )
    steps = checkpoints(tmp_path).steps()
    assert {4, 8, STEPS} <= set(steps)
    assert Checkpointer(tmp_path / "run" / "checkpoints", keep_best=("score", "max")).best_step() == 8
    assert 16 not in steps


def test_shared_state_is_stored_once_by_all_ranks_and_the_rest_per_rank(tmp_path):
    train(tmp_path, width=600, epochs=1)
    folder = tmp_path / "run" / "checkpoints" / "step-6"
    files = json.loads((folder / "manifest.json").read_text())["files"]
    keys = [array[0] for file in files if file["name"] == "model" for array in file["arrays"]]
    assert sorted(keys) == [f"{layer}.{kind}" for layer in (0, 2, 3) for kind in ("bias", "weight")]
    assert {file["file"] for file in files if file["name"] in ("optimizer", "own")} == {
        "optimizer.part-1-of-2.safetensors",
        "optimizer.part-2-of-2.safetensors",
        "own.rank-0.safetensors",
        "own.rank-1.safetensors",
    }


@pytest.mark.parametrize(
    ("saved_as", "resumed_as", "ranks"), [("fsdp", "fsdp", 3), ("fsdp", "ddp", 1), ("ddp", "fsdp", 3)]
)
def test_model_and_optimizer_resume_on_another_number_of_ranks(tmp_path, saved_as, resumed_as, ranks):
    saved = bits(train(tmp_path, parallel=saved_as, epochs=1))
    with Launch(tmp_path, parallel=resumed_as, ranks=ranks, epochs=1) as launch:
        resumed = bits(launch.wait())
    assert [each["model"] for each in resumed] == [saved[0]["model"]] * ranks, launch.output
    assert f"saved on 2 ranks and resumed on {ranks}" in launch.output
    assert "['own'] differed by rank" in launch.output
    assert train(tmp_path, parallel=resumed_as, ranks=ranks, epochs=2)[0]["step"] == 6 + 12 // ranks


def test_all_ranks_fall_back_when_only_one_finds_its_part_damaged(tmp_path, uninterrupted):
    train(tmp_path, epochs=2, run={"save_every_steps": 4})
    (tmp_path / "run" / "checkpoints" / "step-12" / "own.rank-1.safetensors").write_bytes(b"cut")
    with Launch(tmp_path) as launch:
        assert bits(launch.wait()) == uninterrupted("ddp")
    assert [each["step"] for each in launch.events("started")] == [8, 8]


def test_a_folder_that_the_ranks_do_not_share_is_refused_on_entry(tmp_path):
    endings, output = failing(tmp_path, unshared=True)
    assert ["ranks [1] do not see" in each["error"] for each in endings] == [True, True], output


def test_when_a_rank_raises_the_others_say_so_and_torchrun_resumes_by_itself(tmp_path, uninterrupted):
    with Launch(tmp_path, restarts=1, fault=[1, "step", 9, "raise"], run={"save_every_steps": 4}) as launch:
        endings = launch.wait()
    first, second = endings[::2], endings[1::2]
    assert "rank 1 failed: ValueError: bad batch" in first[0]["error"], launch.output
    assert [each["step"] for each in launch.events("started")] == [0, 8, 0, 8]
    assert bits(second) == uninterrupted("ddp")


def test_when_a_rank_is_killed_the_others_name_it(tmp_path):
    options = {"fault": [1, "step", 9, "SIGKILL"], "run": {"save_every_steps": 4}}
    endings, output = failing(tmp_path, nodes=2, environment=IMPATIENT, **options)
    assert "no answer from rank 1: killed or frozen" in endings[0]["error"], output
    assert checkpoints(tmp_path).restore({"own": None}) in (4, 8)


def test_when_a_rank_freezes_the_others_end_in_a_bounded_time(tmp_path):
    options = {"fault": [1, "step", 9, "SIGSTOP"], "run": {"save_every_steps": 4}}
    with Launch(tmp_path, nodes=2, environment=IMPATIENT, **options) as launch:
        assert launch.launchers[0].wait() == 1, launch.output
    assert "no answer from rank 1: killed or frozen" in launch.output
    assert checkpoints(tmp_path).restore({"own": None}) in (4, 8)


def test_a_signal_during_a_slow_job_is_saved_at_once_by_all_ranks(tmp_path, uninterrupted):
    with Launch(tmp_path, fault=[1, "job", 5, "hang"]) as launch:
        os.kill(launch.wait_for("struck", 1)[0]["pid"], signal.SIGTERM)
        while not checkpoints(tmp_path).steps():
            time.sleep(0.01)
    assert checkpoints(tmp_path).steps() == [5]
    assert bits(train(tmp_path)) == uninterrupted("ddp")


def test_signals_at_random_instants(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "stress")
    from stress_ranks import stress

    assert stress(runs=4, seed=1) >= 1


def test_the_ddp_example_is_preempted_and_resumes_to_the_same_bits(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "ddp.py"
    template = extended(RANKS, "sklearn.datasets")

    def last_words(launch):
        launch.wait()
        assert launch.launchers[0].returncode == 0, launch.output
        return [line for line in launch.output.splitlines() if line.startswith("done")]

    with Launch(tmp_path, script=[example, tmp_path / "whole", "--epochs=12"], template=template) as launch:
        (whole,) = last_words(launch)
    script = [example, tmp_path / "run", "--epochs=12"]
    with Launch(tmp_path, script=script, template=template) as launch:
        while "epoch 0" not in launch.output:
            assert launch.is_alive, launch.output
            time.sleep(0.002)
        launch.launchers[0].terminate()
        launch.wait()
    assert "done" not in launch.output
    assert checkpoints(tmp_path).steps()
    with Launch(tmp_path, script=script, template=template) as launch:
        assert last_words(launch) == [whole]


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_three_ranks_whose_sums_depend_on_order_resume_on_the_same_bits(tmp_path, parallel):
    options = {"parallel": parallel, "ranks": 3, "width": 64}
    assert train(tmp_path / "cut", fault=[2, "step", 4, "request_stop"], **options)[0]["step"] < 12
    assert bits(train(tmp_path / "cut", **options)) == bits(train(tmp_path / "whole", **options))


def test_ranks_that_meet_through_a_file_save_and_resume(tmp_path):
    (script := tmp_path / "train.py").write_text(f"""
import os, torch.distributed as dist
from stepkeeper import Run
dist.init_process_group("gloo", "file://{tmp_path}/store", rank=int(os.environ["RANK"]), world_size=2)
for total in (4, 7):
    with Run("{tmp_path}/run", {{"count": 0}}, save_every_steps=3) as run:
        for step in run.steps(total):
            run.state["count"] += 1
dist.destroy_process_group()
""")
    with Launch(tmp_path, script=[script]) as launch:
        launch.wait()
    assert (checkpoints(tmp_path).restore(state := {"count": None}), state) == (7, {"count": 7}), (
        launch.output
    )
