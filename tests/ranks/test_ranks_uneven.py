"""Ranks with uneven numbers of batches, under real torchrun."""

import contextlib
import signal
import traceback

import pytest
import torch
import torch.distributed as dist
from ranks_launcher import run_on_ranks
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer

from stepkeeper import Checkpointer, Preempted, RankError, Run

LENGTHS = [2, 5, 3]


def build(is_zero=False):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(2, 3), nn.Dropout(), nn.Linear(3, 1)))
    if is_zero:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    else:
        optimizer = torch.optim.Adam(model.parameters())
    torch.manual_seed(1 + dist.get_rank())
    return model, optimizer, torch.randn(LENGTHS[dist.get_rank()], 4, 2)


def update(model, optimizer, batches):
    optimizer.zero_grad(set_to_none=False)
    for batch in batches:
        model(batch).square().mean().backward()
    optimizer.step()


def weights(model):
    return [each.tolist() for each in model.parameters()]


def plain(group, is_zero):
    model, optimizer, data = build(is_zero)
    for _ in range(2):
        with Join([model, optimizer] if is_zero else [model]):
            for batches in data.split(group):
                update(model, optimizer, batches)
    return weights(model)


def joined(directory, group=1, is_zero=False, stop_at=None):
    model, optimizer, data = build(is_zero)
    state = {"model": model, "optimizer": optimizer, "agreed": []}

    def evaluate(step):
        dist.all_gather_object(seen := [None] * dist.get_world_size(), weights(model))
        state["agreed"].append(all(each == seen[0] for each in seen))
        if step == stop_at:
            signal.raise_signal(signal.SIGTERM)

    with contextlib.suppress(Preempted), Run(directory, state, progress=False) as run:
        run.every(evaluate, steps=1)
        for _ in run.epochs(2):
            with Join([model, optimizer] if is_zero else [model]):
                for batches in run.batches(data, group=group):
                    update(model, optimizer, batches)
    return {"weights": weights(model), "step": run.step, "agreed": state["agreed"]}


def stopped_at_every_step(folder, group, is_zero):
    whole = joined(folder / "whole", group, is_zero)
    steps = [joined(folder / "cut", group, is_zero, 1 + step)["step"] for step in range(whole["step"])]
    return plain(group, is_zero), whole, steps, joined(folder / "cut", group, is_zero)


@pytest.mark.parametrize(
    ("ranks", "group", "is_zero"), [(2, 1, False), (2, 1, True), (3, 2, False), (3, 1, False)]
)
def test_under_join_a_run_trains_as_torch_does_and_resumes_exactly_from_any_step(
    tmp_path, ranks, group, is_zero
):
    steps = 2 * -(-5 // group)
    for expected, whole, stops, resumed in run_on_ranks(
        tmp_path, ranks, stopped_at_every_step, group, is_zero
    )[0]:
        # In the second epoch Adam's moments differ by rank, and so do the weights, as in plain torch.
        assert (whole["step"], whole["agreed"][: steps // 2]) == (steps, [True] * (steps // 2))
        assert (stops, resumed) == (list(range(1, steps + 1)), whole)
        # On three ranks the order of a sum counts, and a Run settles DDP's buckets a step sooner.
        for ours, theirs in zip(whole["weights"], expected, strict=True):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6 * (ranks > 2))


def other_shapes_of_loop(folder):
    """Rank 0 is out of data after two steps, and rank 1 has five."""
    steps = {}

    def own_loop(run):
        with model.join():
            for batch in data:
                update(model, optimizer, [batch])
                run.end_step()

    def one_pass(run, ending=None):
        with model.join():
            for batch in run.batches(data):
                update(model, optimizer, [batch])
                run.log(loss=abs(run.step - 3))
                if run.step == 3 and ending == "break":
                    break
                if run.step == 3 and ending:
                    getattr(run, ending)()

    def epochs_inside(run):
        for _ in run.epochs(2):
            for batch in run.batches(data):
                update(model, optimizer, [batch])

    def early_termination(run):
        for _ in run.epochs(2):
            with pytest.raises(RuntimeError, match="exhausted"), model.join(throw_on_early_termination=True):  # noqa: PT012
                for batch in run.batches(data):
                    update(model, optimizer, [batch])

    def own_break(run):
        for _ in run.epochs(2):
            with model.join():
                for index in run.batches(range(9)):
                    update(model, optimizer, [data[index]])
                    if index + 1 == len(data):
                        break

    def own_break_inside(run):
        for _ in run.epochs(2):
            for index in run.batches(range(9)):
                update(model, optimizer, [data[index]])
                if index + 1 == len(data):
                    break

    programs = {
        "own loop": own_loop,
        "one pass": one_pass,
        "break": lambda run: one_pass(run, "break"),
        "finish": lambda run: one_pass(run, "finish"),
        "entered first": epochs_inside,
        "early termination": early_termination,
        "own break": own_break,
        "entered first, own break": own_break_inside,
    }
    for name, program in programs.items():
        model, optimizer, data = build()
        run = Run(folder / name, {"model": model}, save_every_steps=2, keep_best=("loss", "min"))
        with model.join() if "entered first" in name else contextlib.nullcontext(), run:
            program(run)
        steps[name] = run.step
    return steps


def test_every_shape_of_loop_works_under_join(tmp_path):
    expected = {"own loop": 5, "one pass": 5, "break": 4, "finish": 4}
    expected |= {"entered first": 10, "early termination": 4, "own break": 10, "entered first, own break": 10}
    assert run_on_ranks(tmp_path, 2, other_shapes_of_loop)[0] == [expected] * 2
    for name, step in expected.items():
        assert Checkpointer(tmp_path / name / "checkpoints").steps()[-1] == step
    assert Checkpointer(tmp_path / "one pass" / "checkpoints").best_step() == 4


def without_join(folder):
    model, optimizer, data = build()
    try:
        with Run(folder, {"model": model}) as run:
            for batch in run.batches(data):
                update(model, optimizer, [batch])
    except RankError as error:
        if dist.get_rank() == 0:  # it would exit, and so end the collective that the other is stuck in
            update(model, optimizer, data[:1])
        return str(error)


def test_without_join_the_ranks_end_with_an_error_that_gives_each_count(tmp_path):
    for error in run_on_ranks(tmp_path, 2, without_join)[0]:
        assert "rank 0: 2 steps of epoch 0; rank 1: 3 steps of epoch 0 so far, out of 5" in error
        assert "ddp.join()" in error


def lone_break_with_early_termination(folder):
    model, optimizer, data = build()
    try:
        with Run(folder) as run, model.join(throw_on_early_termination=True):
            for index in run.batches(range(4)):
                update(model, optimizer, data[:1])
                if (dist.get_rank(), index) == (0, 1):
                    break
    except RuntimeError as error:
        if dist.get_rank() == 0:  # it would exit, and so end the collective that the other is stuck in
            dist.all_reduce(torch.tensor([0, 1]), dist.ReduceOp.MAX)
        return "".join(traceback.format_exception_only(error))


def test_a_break_on_one_rank_is_an_error_where_none_may_be_left_behind(tmp_path):
    for error in run_on_ranks(tmp_path, 2, lone_break_with_early_termination)[0]:
        assert "rank 0: 2 steps of epoch 0; rank 1: 3 steps of epoch 0 so far" in error


def until(folder, last):
    model, optimizer, data = build()
    steps = 0
    with Run(folder, {"model": model}) as run, model.join():
        run.every(lambda step: step == last and run.request_stop(), steps=1)
        for batch in run.batches(data):
            update(model, optimizer, [batch])
            steps += 1
    return steps


def test_on_other_ranks_all_start_again_although_some_were_out_of_data(tmp_path):
    assert run_on_ranks(tmp_path, 2, until, 3)[0] == [2, 3]
    steps, output = run_on_ranks(tmp_path, 1, until, None)
    assert (steps, "The epoch starts again" in output) == ([2], True)
