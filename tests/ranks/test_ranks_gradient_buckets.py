"""On three ranks, the order in which DDP sums gradients changes the bits."""

import gc

import pytest
import torch
import torch.distributed as dist
from exact_support import Warnings
from ranks_launcher import run_on_ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from stepkeeper import Run


def in_a_closure(wrapper):
    return lambda batch: wrapper(batch)


def train(directory, totals, case):
    for total in totals:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Linear(64, 1))
        optimizer, hooked = torch.optim.SGD(model.parameters(), 0.5), []
        model[0].weight.register_hook(hooked.append)
        if case != "wrapped in the block":
            wrapper = DistributedDataParallel(model, static_graph=case.startswith("static"))
        teacher = DistributedDataParallel(nn.Linear(2, 2)).requires_grad_(False)
        for _ in range(2 if case == "static, warmed up" else 0):
            wrapper(torch.zeros(1, 64)).sum().backward()
        hooked.clear()
        unrelated = nn.Module()
        unrelated.modules = ["which hides the method"]
        if case == "frozen heap":
            wrapper = in_a_closure(wrapper)
            gc.freeze()
        torch.manual_seed(dist.get_rank())
        with Run(directory, {"model": model, "optimizer": optimizer, "teacher": teacher.module}) as run:
            if case == "wrapped in the block":
                wrapper = DistributedDataParallel(model)
            first = run.step
            run.ignore("hooked")
            for _ in run.steps(total):
                optimizer.zero_grad()
                wrapper(torch.randn(4, 64)).square().mean().backward()
                optimizer.step()
        assert len(hooked) == total - first
    return [each.tolist() for each in model.parameters()]


def resume_each(folder, cases):
    found = {}
    for case in cases:
        with Warnings(routine="stepkeeper: resumed .*") as said:
            is_exact = train(folder / case / "cut", [3, 6], case) == train(folder / case / "whole", [6], case)
        found[case] = is_exact, said
    return found


@pytest.mark.timeout(180)
def test_a_resume_is_exact_or_says_why_not(tmp_path):
    exact = ["wrapper not in the state", "wrapped in the block", "static, warmed up", "frozen heap"]
    (found, *_), _ = run_on_ranks(tmp_path, 3, resume_each, [*exact, "static"])
    assert [found[case] for case in exact] == [[True, []]] * len(exact)
    is_exact, said = found["static"]
    assert not is_exact
    assert "with static_graph=True, it sums in another order" in said[0]
