"""Sharded state under real torchrun: what is saved comes back, on the same ranks and on others."""

import itertools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checkpoint_support import exact
from cli_support import command
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from ranks_launcher import run_on_ranks
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

from stepkeeper import Checkpointer, CheckpointError, Run, UnstorableError
from stepkeeper._cli.inspection import examine
from stepkeeper._frameworks.torch import _dtensors
from stepkeeper.checkpoint._format import _slabs

MESHES = {
    4: [[0, 1, 2, 3], [[0, 1], [2, 3]], [[0, 2], [1, 3]], [1, 3], [[0], [1], [2]], [[[0, 1]], [[2, 3]]], [2]],
    3: [[0, 1, 2], [[0, 1, 2]], [0, 2]],
}


@st.composite
def layouts(draw, ranks, axes):
    """A mesh's number, and for each of its dimensions None, or an axis and a split factor."""
    mesh = draw(st.integers(0, len(MESHES[ranks]) - 1))
    cuts = st.tuples(st.integers(0, axes - 1), st.integers(1, 3)) | st.none() if axes else st.none()
    return mesh, [draw(cuts) for _ in torch.tensor(MESHES[ranks][mesh]).shape]


@st.composite
def arrays(draw):
    shape = draw(st.lists(st.sampled_from([7, 12, 5, 2, 1, 0]), max_size=3))
    dtype = draw(st.sampled_from(["float32", "bfloat16", "complex128", "int64"]))
    saved, *restored = (draw(layouts(ranks, len(shape))) for ranks in (4, 4, 3))
    return {"shape": shape, "dtype": dtype, "saved": saved, "4": restored[0], "3": restored[1]}


def whole_of(case):
    return (
        (1 + torch.arange(math.prod(case["shape"]))).reshape(case["shape"]).to(getattr(torch, case["dtype"]))
    )


def placement_of(cut):
    if cut is None:
        return Replicate()
    return Shard(cut[0]) if cut[1] == 1 else _StridedShard(cut[0], split_factor=cut[1])


def distribute(whole, mesh, cuts):
    """Where the factors stand for an order of cutting, torch takes them so, but not distribute_tensor."""
    placements = list(map(placement_of, cuts))
    tensor = distribute_tensor(whole, mesh, placements, src_data_rank=None)
    order = DTensorSpec._maybe_convert_StridedShard_to_shard_order(tuple(placements), mesh)
    if not order or mesh.get_coordinate() is None:
        return tensor
    local = whole
    for entry in order:
        for at in entry.mesh_dims:
            chunks, _ = Shard(entry.tensor_dim)._split_tensor(local, mesh.size(at), with_padding=False)
            local = chunks[mesh.get_coordinate()[at]]
    return DTensor.from_local(local.clone(), mesh, placements, shape=whole.shape, stride=whole.stride())


@given(st.integers(0, 60) | st.just(50257), st.integers(1, 8), st.integers(1, 4))
def test_fsdp2_cuts_what_tensor_parallelism_has_cut(rows, replicas, ways):
    for replica, way in itertools.product(range(replicas), range(ways)):
        expected = torch.arange(rows)
        for count, index in [(ways, way), (replicas, replica)]:
            expected = Shard(0)._split_tensor(expected, count, with_padding=False)[0][index]
        (start,), (size,) = _dtensors._cut_out((rows,), ((0, ways), (0, 1)), (replicas, ways), (replica, way))
        assert list(range(start, start + size)) == expected.tolist()


def save_and_restore(folder, cases, layout_names):
    """The first layout is saved if nothing is yet. Returns the cases that a later one restores wrongly."""
    meshes = [DeviceMesh("cpu", each) for each in MESHES[dist.get_world_size()]]
    wrong = []

    def cut(case, name, whole):
        mesh, cuts = case[name]
        return distribute(whole, meshes[mesh], cuts)

    for number, name in enumerate(layout_names):
        is_new = (number, name) == (0, "saved")
        tensors = [cut(case, name, whole_of(case) * is_new) for case in cases]
        plain = [each for each in tensors if not each.is_complex()]  # which safetensors has a type for
        with Run(folder / "run", {"tensors": tensors, "plain": plain}, progress=False) as run:
            list(run.steps(1))
        for case, tensor in zip(cases, tensors, strict=True):
            if not torch.equal(tensor.to_local(), cut(case, name, whole_of(case)).to_local()):
                wrong.append([name, case])
    return wrong


@pytest.mark.skipif(torch.__version__ < "2.10", reason="asks torch for the order of the cuts")
@given(st.lists(arrays(), min_size=120, max_size=120).filter(lambda cases: len(set(map(str, cases))) > 60))
@settings(max_examples=2, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
def test_any_layout_comes_back_as_it_was_as_another_on_other_ranks_and_whole(tmp_path_factory, cases):
    folder = tmp_path_factory.mktemp("layouts")
    assert run_on_ranks(folder, 4, save_and_restore, cases, ["saved", "saved", "4"])[0] == [[]] * 4
    assert run_on_ranks(folder, 3, save_and_restore, cases, ["3"])[0] == [[]] * 3
    Checkpointer(folder / "run" / "checkpoints").restore(state := {"tensors": None})
    pairs = zip(cases, state["tensors"], strict=True)
    assert [case for case, tensor in pairs if not torch.equal(tensor, whole_of(case))] == []
    with mock.patch.object(_slabs, "SLAB_BYTES", 40):
        command("export", folder / "run", "--name", "plain", "-o", folder / "out")
    expected = [whole_of(case) for case in cases if case["dtype"] != "complex128"]
    exported = load_file(folder / "out")
    assert exact([exported[str(at)] for at in range(len(exported))]) == exact(expected)


def values(tensors):
    return [(each.full_tensor() if isinstance(each, DTensor) else each).tolist() for each in tensors]


def moments_of(optimizer, model):
    local = getattr(optimizer, "optim", optimizer)
    held = {name: local.state[each] for name, each in model.named_parameters() if local.state.get(each)}
    return {name: values(each[key] for key in sorted(each)) for name, each in held.items()}


def train(directory, model, optimizer, total):
    with Run(directory, {"model": model, "optimizer": optimizer}, progress=False) as run:
        for step in run.steps(total):
            optimizer.zero_grad()
            model(torch.full((2, 8), step + 1.0) + torch.arange(8)).square().sum().backward()
            optimizer.step()
    return {"model": values(model.parameters()), "moments": moments_of(optimizer, model)}


def pipeline(folder, runs):
    """Two stages with layers of equal shapes, each sharded over its own ranks."""
    grid = init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("stage", "shard"))
    stage, results = grid["stage"].get_local_rank(), []
    for name, total in runs:
        torch.manual_seed(stage)
        model = nn.Sequential()
        model.add_module("layer" if name == "alike" else f"stage{stage}", nn.Linear(8, 5))
        optimizer = torch.optim.Adam(fully_shard(model, mesh=grid["shard"]).parameters())
        try:
            results.append(train(folder / name, model, optimizer, total))
        except CheckpointError as error:
            results.append(str(error))
    return results


def replicated_stages(folder):
    stages = init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("stage", "replica"))
    torch.manual_seed(stages["stage"].get_local_rank())
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 8), process_group=stages["replica"].get_group())
    try:
        train(folder / "replicated", model, torch.optim.Adam(model.parameters()), 1)
    except CheckpointError as error:
        return str(error)


@pytest.mark.parametrize(("saved", "resumed"), [(2, 4), (4, 2)])
def test_replicated_stages_that_cannot_be_told_apart_are_refused_on_other_ranks(tmp_path, saved, resumed):
    assert run_on_ranks(tmp_path, saved, replicated_stages)[0] == [None] * saved
    for error in run_on_ranks(tmp_path, resumed, replicated_stages)[0]:
        assert "name each stage's layers apart" in error


def test_pipeline_stages_resume_exactly_and_each_finds_its_own_on_other_ranks(tmp_path):
    runs = [["whole", 4], ["cut", 2], ["cut", 4], ["alike", 2], ["alike", 4]]
    saved, _ = run_on_ranks(tmp_path, 4, pipeline, runs)
    for whole, _, resumed, _, alike in saved:
        assert (resumed, alike["model"]) == (whole, whole["model"])
    assert saved[0][0]["model"] != saved[2][0]["model"]
    command("export", tmp_path / "whole", "-o", tmp_path / "out")
    joined = {key: each.tolist() for key, each in load_file(tmp_path / "out").items()}
    assert [[joined[f"stage{at}.{key}"] for key in ("weight", "bias")] for at in (0, 1)] == [
        saved[0][0]["model"],
        saved[2][0]["model"],
    ]
    assert "export each with --rank" in command("export", tmp_path / "alike", "-o", tmp_path / "out").stderr
    command("export", tmp_path / "alike", "--rank", 3, "-o", tmp_path / "out")
    assert load_file(tmp_path / "out")["layer.weight"].tolist() == saved[2][0]["model"][0]
    restored, _ = run_on_ranks(tmp_path, 2, pipeline, [["whole", 4], ["alike", 4]])
    assert [each[0] for each in restored] == [saved[0][0], saved[2][0]]
    assert all("name each stage's layers apart" in each[1] for each in restored)


def zero(folder, runs):
    results = []
    for name, total, kind in runs:
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(8, 6), nn.Linear(6, 6), nn.Linear(6, 3))
        parameters = list(layers.parameters())[:: -1 if kind == "reordered" else 1]
        model = fully_shard(layers) if kind == "fsdp" else nn.parallel.DistributedDataParallel(layers)
        if kind in ("plain", "fsdp"):
            optimizer = torch.optim.Adam(model.parameters())
        else:
            optimizer = ZeroRedundancyOptimizer(parameters, torch.optim.Adam)
        result = train(folder / name, model, optimizer, total)
        results.append(result | {"moments": moments_of(optimizer, layers)})
    return results


def test_zero_resumes_exactly_and_its_moments_move_to_other_ranks_and_optimizers(tmp_path):
    runs = [["whole", 4, "zero"], ["cut", 2, "zero"], ["cut", 4, "zero"], ["from plain", 4, "plain"]]
    saved, _ = run_on_ranks(tmp_path, 2, zero, runs)
    assert [each[0] for each in saved] == [each[2] for each in saved]
    moments = saved[0][0]["moments"] | saved[1][0]["moments"]
    assert len(saved[0][0]["moments"]) < len(moments) == 6
    runs = [["whole", 4, kind] for kind in ("zero", "reordered", "plain", "fsdp")] + [
        ["from plain", 4, "zero"]
    ]
    restored, output = run_on_ranks(tmp_path, 3, zero, runs)
    for (_, _, kind), results in zip(runs, zip(*restored, strict=True), strict=True):
        assert {name: value for each in results for name, value in each["moments"].items()} == moments
        assert sum(len(each["moments"]) for each in results) == (18 if kind in ("plain", "fsdp") else 6)
    assert "differed by rank" not in output


def consolidated(folder):
    model = nn.Sequential(nn.Linear(8, 6), nn.Linear(6, 3))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    model(torch.ones(8)).sum().backward()
    optimizer.step()
    optimizer.consolidate_state_dict(0)
    with Checkpointer(folder / str(dist.get_rank())) as checkpointer:
        try:
            checkpointer.save(1, {"model": model, "optimizer": optimizer})
        except RuntimeError as error:
            return str(error)
        checkpointer.restore({"optimizer": (plain := torch.optim.Adam(model.parameters()))})
    return len(plain.state)


def test_a_checkpointer_saves_all_of_zero_or_refuses(tmp_path):
    (moments, error), _ = run_on_ranks(tmp_path, 2, consolidated)
    assert (moments, "consolidate_state_dict" in error) == (4, True)


def refusals(folder):
    mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()
    lopsided = DTensor.from_local(torch.ones(1 + 2 * rank), mesh, [Shard(0)], shape=(4,), stride=(1,))
    parameters = nn.Linear(2, 2).parameters()
    overlapped = ZeroRedundancyOptimizer(parameters, torch.optim.Adam, overlap_with_ddp=True)
    errors = []
    for value in (lopsided, DTensor.from_local(torch.ones(2), mesh, [Partial()]), overlapped):
        with pytest.raises((UnstorableError, TypeError)) as raised, Run(folder, {"value": value}):
            pytest.fail("entered")
        errors.append(str(raised.value))
    return errors


def test_what_could_not_be_restored_is_refused_on_entering(tmp_path):
    for lopsided, partial, overlapped in run_on_ranks(tmp_path, 2, refusals)[0]:
        assert "by its placements should be [2]" in lopsided
        assert "a reduction pending" in partial
        assert "overlap_with_ddp=True" in overlapped


def made_by_training(folder, totals):
    """An average that the first step creates, and moments of another shape than their parameter's."""
    mesh, results = init_device_mesh("cpu", (dist.get_world_size(),)), []
    for name, total in totals:
        weight = nn.Parameter(distribute_tensor(torch.ones(5, 3), mesh, [Shard(0)]))
        optimizer = torch.optim.SGD([weight], 0.1)
        with Run(folder / name, {"weight": weight, "optimizer": optimizer, "average": {}}) as run:
            for _ in run.steps(total):
                average, moments = run.state["average"], optimizer.state[weight]
                average["weight"] = average.get("weight", 0) + weight.detach()
                moments["rows"] = moments.get("rows", 0) + weight.detach().sum(1)
        results.append([str(each.placements) for each in (average_of(run), optimizer.state[weight]["rows"])])
        results.append(values([average_of(run), optimizer.state[weight]["rows"]]))
    return results


def average_of(run):
    return run.state["average"]["weight"]


def test_a_dtensor_that_a_restart_has_yet_to_make_comes_back_sharded(tmp_path):
    (saved, _), _ = run_on_ranks(tmp_path, 2, made_by_training, [["whole", 3], ["cut", 1], ["cut", 2]])
    (resumed, *_), _ = run_on_ranks(tmp_path, 3, made_by_training, [["cut", 3]])
    assert resumed == saved[:2]
    (alone,), _ = run_on_ranks(tmp_path, 1, made_by_training, [["whole", 3]])
    assert alone == saved[:2]


def accumulating(folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))

    def attempt(name, kind, total):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 6), nn.Linear(6, 3))
        options = {"mesh": mesh}
        if kind == "tensor parallel":
            parallelize_module(model, mesh["inner"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
            options = {"mesh": mesh["outer"]}
        elif kind == "mixed precision":
            options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        optimizer = torch.optim.Adam(fully_shard(model, **options).parameters())
        set_sync = model.set_requires_all_reduce if kind == "all-reduce" else model.set_requires_gradient_sync
        torch.manual_seed(mesh["outer"].get_local_rank())
        with Run(folder / kind / name, {"model": model, "optimizer": optimizer}, progress=False) as run:
            for step in run.steps(total):
                set_sync(step % 3 == 2)
                model(torch.randn(2, 8)).square().sum().backward()
                if step % 3 == 2:
                    optimizer.step()
                    optimizer.zero_grad()
        return values(model.parameters())

    inexact = []
    for kind in ("plain", "all-reduce", "mixed precision", "tensor parallel"):
        *_, resumed = [attempt("cut", kind, total) for total in (4, 5, 6)]
        if resumed != attempt("whole", kind, 6):
            inexact.append(kind)
    return inexact


def test_gradients_that_fsdp2_has_yet_to_reduce_come_back(tmp_path):
    assert run_on_ranks(tmp_path, 4, accumulating)[0] == [[]] * 4


def scheduled_and_hooked(folder):
    rank, layer = dist.get_rank(), nn.Linear(8, 8)
    schedule = ScheduleGPipe(PipelineStage(layer, rank, 2, "cpu"), 2, loss_fn=nn.functional.mse_loss)
    with Run(folder / "pipeline", {f"stage{rank}": layer}) as run:
        for _ in run.steps(4):
            layer.zero_grad()
            schedule.step(target=torch.ones(4, 8)) if rank else schedule.step(torch.randn(4, 8))
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 8))
    model.register_comm_hook(powerSGD_hook.PowerSGDState(None), powerSGD_hook.powerSGD_hook)
    with Run(folder / "hooked", {"model": model}) as run:
        for _ in run.steps(1):
            pass


@pytest.mark.skipif(torch.__version__ < "2.10", reason="torch's own schedule aborts on gloo")
def test_a_hook_with_a_state_is_named_and_a_pipelines_schedule_is_not(tmp_path):
    _, output = run_on_ranks(tmp_path, 2, scheduled_and_hooked)
    assert (output.count("would not be exact"), "PowerSGDState starts over" in output) == (1, True), output
    assert {"stage0/weight", "stage1/weight"} <= examine(tmp_path / "pipeline", False)["signature"].keys()


def offloaded(folder):
    """As under CPUOffloadPolicy, the shards are on the host and their mesh is on GPUs."""
    mesh = init_device_mesh("cpu", (2,))
    saved, restored = (distribute_tensor(torch.full((4,), value), mesh, [Shard(0)]) for value in (1.0, 0.0))
    with Run(folder, {"w": saved}) as run:
        list(run.steps(1))
    with mock.patch.object(DeviceMesh, "device_type", "cuda", create=True), Run(folder, {"w": restored}):
        return restored.to_local().tolist()


def test_offloaded_shards_are_restored_without_going_to_the_device_of_their_mesh(tmp_path):
    assert run_on_ranks(tmp_path, 2, offloaded)[0] == [[1, 1]] * 2
