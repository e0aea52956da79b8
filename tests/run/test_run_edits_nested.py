"""Editing a scheduler that is a part of another."""

import pytest
from exact_support import Warnings

from stepkeeper import Run

torch = pytest.importorskip("torch")
lr = torch.optim.lr_scheduler

WRAPPERS = {
    "sequential": lambda o, inner: lr.SequentialLR(o, [lr.ConstantLR(o, 0.5, 2), inner], [2]),
    "chained": lambda o, inner: lr.ChainedScheduler([lr.ConstantLR(o, 0.5, 2), inner]),
}


def rates_by_step(folder, total, wrap):
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    scheduler = wrap(optimizer, lr.ExponentialLR(optimizer, 0.01 ** (1 / total)))
    rates = {}
    with Run(folder, {"weight": weight, "optimizer": optimizer, "scheduler": scheduler}) as run:
        run.ignore("rates")
        for step in run.steps(total):
            rates[step] = optimizer.param_groups[0]["lr"]
            optimizer.step()
            scheduler.step()
    return rates


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_an_inner_schedulers_argument_that_is_worked_out_from_the_total_applies(tmp_path, wrap):
    unbroken = rates_by_step(tmp_path / "unbroken", 11, wrap)
    rates_by_step(tmp_path / "edited", 7, wrap)
    with Warnings() as said:
        resumed = rates_by_step(tmp_path / "edited", 11, wrap)
    assert resumed == pytest.approx({step: unbroken[step] for step in range(7, 11)})
    assert any("new settings apply" in line and "gamma" in line for line in said)
