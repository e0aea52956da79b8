"""Hooks and functions that a program attaches to its model in mid-run, or takes off."""

import functools

import pytest
from exact_support import Warnings, assert_exact, through_stops, warning_of

from stepkeeper import Run

torch = pytest.importorskip("torch")


def halve(*arguments):
    return arguments[-1] / 2


def shrink(optimizer, args, kwargs):
    optimizer.param_groups[0]["params"][0].data /= 2


def replace_forward(model, optimizer, handle):
    model[0].forward = torch.tanh


def replace_activation(model, optimizer, handle):
    model[2] = torch.nn.Tanh()


CHANGES = {
    "model.0: the hook halve is missing": lambda model, *_: model[0].register_forward_hook(halve),
    "model.0.weight: the hook halve is missing": lambda model, *_: model[0].weight.register_hook(halve),
    "optimizer: the hook shrink is missing": lambda _, optimizer, __: optimizer.register_step_post_hook(
        shrink
    ),
    "model.0: forward = tanh is missing": replace_forward,
    "model.2: the layer ReLU is back; model.2: the layer Tanh is missing": replace_activation,
    "model.1: the hook halve is back": lambda model, optimizer, handle: handle.remove(),
}


def train(directory, change, is_due):
    torch.manual_seed(1)
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 1), torch.nn.ReLU())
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
    assert sum(f"({named})" in line for line in said) == 1, said


@pytest.mark.parametrize("named", [each for each in CHANGES if "layer" not in each])
def test_one_that_it_makes_again_is_exact(tmp_path, named):
    assert_exact(
        tmp_path, functools.partial(train, change=CHANGES[named], is_due=lambda step: step >= 2), [3]
    )


def hooking(directory, is_once):
    torch.manual_seed(0)
    model, handle = torch.nn.Linear(3, 1), None
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    with Run(directory, {"model": model, "optimizer": optimizer}) as run:
        for epoch in run.epochs(4):
            if epoch >= 1 and not (is_once and handle):
                handle = model.register_forward_hook(halve)
            for _ in run.batches(range(2)):
                optimizer.zero_grad()
                model(torch.randn(2, 3)).square().mean().backward()
                optimizer.step()
    return model.weight.tolist()


def test_a_handle_is_no_state_and_hooks_that_pile_up_are_counted(tmp_path):
    assert_exact(tmp_path, functools.partial(hooking, is_once=True), [2])
    with Warnings() as said:
        through_stops(functools.partial(hooking, tmp_path / "piled", is_once=False), every=8)
    assert "(model: the hook halve is missing)" in said[0]


def test_a_handle_that_tells_of_a_hook_which_is_gone_again_is_named(tmp_path):
    def train(directory):
        model, handle = torch.nn.Linear(1, 1), None
        with Run(directory, {"model": model}) as run:
            for step in run.steps(6):
                if handle is None:
                    handle = model.register_forward_hook(halve)
                if step == 1:
                    handle.remove()

    assert "handle" in warning_of(train, tmp_path)


def test_one_lambda_for_another_in_the_first_step_of_ones_own_loop_is_named_unless_ignored(tmp_path):
    def said_by(total, ignored=()):
        model = torch.nn.Identity()
        model.forward = lambda x: x
        with Warnings() as said, Run(tmp_path / str(ignored), {"model": model}) as run:
            run.ignore(*ignored)
            while run.step < total:
                if run.step == 0:
                    model.forward = lambda x: 2 * x
                run.end_step()
        return "".join(said)

    assert said_by(1) == said_by(1, ["model"]) == said_by(5, ["model"]) == ""
    assert "model: forward = lambda #" in said_by(5)
