"""`stepkeeper export` and `stepkeeper fork`."""

import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from checkpoint_support import exact, save
from cli_support import command, files_of, rows_of, status_of
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

from stepkeeper import Checkpointer, Run
from stepkeeper._history import read_metrics, run_folder_at
from stepkeeper.checkpoint import _parts, _unchanged
from stepkeeper.checkpoint._format import _slabs

DATA = Path(__file__).parents[1] / "data"


def train(folder, total, finishes=False, **options):
    """The loss is least at step 4."""
    rng = np.random.default_rng(0)
    model = {"frozen": np.arange(1000.0), "w": np.zeros(3, np.float32)}
    options = {"save_every_steps": 2, "keep": 2, "keep_best": ("loss", "min")} | options
    with Run(folder, {"model": model, "rng": rng}, **options) as run:
        run.every(lambda step: run.log(loss=abs(step - 4)), steps=2)
        for step in run.steps(total):
            model["w"] += rng.random(3)
            run.log(w=model["w"][0])
            if finishes and step == total - 1:
                run.finish()
    return model


@pytest.fixture
def split_files(monkeypatch):
    for module in (_unchanged, _parts):
        monkeypatch.setattr(module, "LEAST_SHARED_BYTES", 1000)


def exported(source, output, *options):
    result = command("export", source, "-o", output, *options)
    assert result.exit_code == 0, result.output
    return exact(dict(sorted(load_file(output).items())))


def test_an_export_loads_into_a_model_with_tied_weights_buffers_and_metrics(tmp_path):
    torch, torchmetrics = pytest.importorskip("torch"), pytest.importorskip("torchmetrics")
    from safetensors.torch import load_file

    def build():
        model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 5))
        model[2].weight, model.accuracy = model[0].weight, torchmetrics.MeanMetric()
        model.register_buffer("odd", torch.rand(3).bfloat16())
        model.register_buffer("turned", torch.rand(2, 3).T)
        return model

    model = build()
    with Run(tmp_path / "run", {"model": model, "optimizer": torch.optim.Adam(model.parameters())}) as run:
        list(run.steps(1))
    result = command("export", tmp_path / "run", "-o", tmp_path / "out.safetensors")
    assert "wrote 'model' of step 1" in result.stdout
    (fresh := build()).load_state_dict(load_file(tmp_path / "out.safetensors"))
    assert exact(fresh.state_dict()) == exact(model.state_dict())


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_an_export_joins_split_files_and_takes_the_newest_the_best_or_a_step(
    tmp_path, store_for, split_files, kind
):
    run, output = tmp_path / "run" if kind == "folder" else store_for(kind).url, tmp_path / "out.safetensors"
    last = train(run, 10)
    assert exported(run, output) == exact(last)
    assert exported(run, output, "--best") == exact(train(tmp_path / "4", 4))
    assert exported(run, output, "--step", 8) == exact(train(tmp_path / "8", 8))
    assert exported(f"{run}/checkpoints/step-8", output) == exact(train(tmp_path / "8", 8))


@given(sizes=st.lists(st.sampled_from([0, 1, 7, 2**18, 2**19 + 3, 2**20]), min_size=1, max_size=4))
@settings(max_examples=15)
def test_arrays_of_any_sizes_come_out_whole(tmp_path_factory, sizes):
    folder = tmp_path_factory.mktemp("sizes")
    model = {f"{at}": np.arange(size, dtype=["i4", "u1", "f8"][at % 3]) for at, size in enumerate(sizes)}
    save(folder / "saved", {"model": model})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_slabs, "SLAB_BYTES", 3 << 20)
        assert exported(folder / "saved", folder / "out") == exact(model)
    shutil.rmtree(folder)


def test_an_export_needs_less_memory_than_its_largest_array(tmp_path, monkeypatch):
    monkeypatch.setattr(_slabs, "SLAB_BYTES", 2 << 20)
    save(tmp_path / "saved", {"model": {name: np.zeros(20 << 20, np.uint8) for name in "ab"}})
    tracemalloc.start()
    command("export", tmp_path / "saved", "-o", tmp_path / "out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 << 20 < (tmp_path / "out").stat().st_size


def test_a_tree_is_exported_under_its_paths_and_what_is_no_array_is_named(tmp_path):
    save(
        tmp_path / "saved", {"params": {"layers": [{"w": np.ones(1)}], 3: np.zeros(2), "act": "relu"}, "n": 1}
    )
    result = command("export", tmp_path / "saved", "-o", tmp_path / "out")
    assert list(load_file(tmp_path / "out")) in (["3", "layers.0.w"], ["layers.0.w", "3"])
    command("export", tmp_path / "saved", "--name", "params.layers", "-o", tmp_path / "new" / "part")
    assert list(load_file(tmp_path / "new" / "part")) == ["0.w"]
    assert "left out, since they are not arrays: act" in result.stdout


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--name", "net"], "has no 'net': choose from ['model'"),
        (["--step", "3"], "no checkpoint of step 3"),
        (["--best"], "as keep_best would"),
        (["--best", "--step", "2"], "not both"),
        (["--rank", "1"], "ranks 0 to 0"),
        (["-o", "run/checkpoints/step-2/model.safetensors"], "inside a checkpoint"),
        (["--name", "model.net"], "has no 'model.net'"),
    ],
)
def test_an_export_that_cannot_be_made_says_why_and_changes_nothing(tmp_path, monkeypatch, options, said):
    monkeypatch.chdir(tmp_path)
    train("run", 2, keep_best=None)
    before = files_of(tmp_path)
    result = command("export", "run", *options)
    assert result.exit_code != 0
    assert said in result.stderr
    assert files_of(tmp_path) == before


def test_damage_is_never_exported_or_forked(tmp_path):
    train(tmp_path / "run", 4)
    path = tmp_path / "run/checkpoints/step-4/model.safetensors"
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    for name, *arguments in ("export", "-o", tmp_path / "out"), ("fork", tmp_path / "fork"):
        assert "checksum" in command(name, tmp_path / "run", *arguments, "--step", 4).stderr
        assert "step 2" in command(name, tmp_path / "run", *arguments).stdout


@pytest.mark.parametrize(("source", "target"), [("folder", "folder"), ("folder", "s3"), ("s3", "folder")])
def test_a_fork_goes_on_as_its_original_did_and_needs_nothing_of_it(
    tmp_path, store_for, split_files, source, target
):
    old, new = (
        tmp_path / name if kind == "folder" else store_for(kind).url
        for kind, name in [(source, "a"), (target, "b")]
    )
    train(old, 10)
    assert "forked step 4" in command("fork", old, new, "--best").stdout
    assert f"forked from {old} at step 4" in command("status", new).stdout
    assert status_of(old)["step"] == 10
    shutil.rmtree(tmp_path / "a", ignore_errors=True)

    assert exact(train(new, 12)) == exact(train(tmp_path / "unbroken", 12))
    (folder := run_folder_at(new)).refresh()
    rows = [row for rows in read_metrics(folder) for row in rows if row.pop("wall_time")]
    assert rows == rows_of(tmp_path / "unbroken")
    assert Checkpointer(f"{new}/checkpoints").best_step() == 4


def test_a_fork_of_a_run_that_was_finished_for_good_trains_on(tmp_path):
    train(tmp_path / "a", 4, finishes=True)
    before = files_of(tmp_path / "a")
    command("fork", tmp_path / "a", tmp_path / "b")
    assert exact(train(tmp_path / "b", 6)) == exact(train(tmp_path / "unbroken", 6))
    assert files_of(tmp_path / "a") == before


def test_a_fork_refuses_to_replace_a_run(tmp_path):
    train(tmp_path / "a", 2), train(tmp_path / "b", 4)
    for target in "ab":
        before = files_of(tmp_path)
        assert "holds a run already" in command("fork", tmp_path / "a", tmp_path / target).stderr
        assert files_of(tmp_path) == before


def test_a_checkpoint_of_release_0_1_can_be_exported(tmp_path):
    pytest.importorskip("torch")
    from safetensors.torch import load_file

    command("export", DATA / "checkpoint-v1", "-o", tmp_path / "out")
    assert exact(load_file(tmp_path / "out")) == exact(
        load_file(DATA / "checkpoint-v1/step-7/model.safetensors")
    )
