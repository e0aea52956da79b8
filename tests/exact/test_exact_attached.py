"""Hooks and functions that a program attaches to its model in mid-run, or takes off."""

import functools

import pytest
from exact_support import Warnings, assert_exact, through_stops

from stepkeeper import Run

torch = pytest.importorskip("torch")


def halve(*arguments):
    return arguments[-1] / 2


def shrink(optimizer, args, kwargs):
    optimizer.param_groups[0]["params"][0].data /= 2


def replace_forward(model, optimizer, handle):
    model[0].forward = torch.tanh


CHANGES = {
    "model.0: the hook halve is missing": lambda model, *_: model[0].register_forward_hook(halve),
    "model.0.weight: the hook halve is missing": lambda model, *_: model[0].weight.register_hook(halve),
    "optimizer: the hook shrink is missing": lambda _, optimizer, __: optimizer.register_step_post_hook(
        shrink
    ),
    "model.0: forward = tanh is missing": replace_forward,
    "model.1: the hook halve is back": lambda model, optimizer, handle: handle.remove(),
}


def train(directory, change, is_due):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    change = functools.cache(
        functools.partial(change, model, optimizer, model[1].register_forward_hook(halve))
    )
    with Run(directory, {"model": model, "optimizer": optimizer}) as run:
        for step in run.steps(8):
            if is_due(step):
                change()
            optimizer.zero_grad()
            model(torch.randn(2, 3)).square().mean().backward()
            optimizer.step()
    return [each.tolist() for each in model.parameters()]


@pytest.mark.parametrize("named", CHANGES)
def test_a_change_that_a_resume_does_not_make_again_is_named(tmp_path, named):
    once = functools.partial(train, change=CHANGES[named], is_due=lambda step: step == 2)
    with Warnings() as said:
        assert through_stops(lambda: once(tmp_path / "cut"), every=5) != once(tmp_path / "whole")
    assert len(said) == 1, said
    assert f"({named})" in said[0]


@pytest.mark.parametrize("named", CHANGES)
def test_one_that_it_makes_again_is_exact(tmp_path, named):
    assert_exact(
        tmp_path, functools.partial(train, change=CHANGES[named], is_due=lambda step: step >= 2), [3]
    )
