"""A schedule whose length comes from the loader, when an epoch has another number of steps."""

import warnings

import pytest

from stepkeeper import Run

torch = pytest.importorskip("torch")
lr = torch.optim.lr_scheduler

EPOCHS = 4
SCHEDULES = {
    "cosine": lambda o, steps: lr.CosineAnnealingLR(o, steps),
    "one cycle": lambda o, steps: lr.OneCycleLR(o, 0.1, total_steps=steps),
    "function": lambda o, steps: lr.LambdaLR(o, lambda step: 1 - step / steps),
    "milestones": lambda o, steps: lr.MultiStepLR(o, [steps // 4, steps // 2]),
    "warm-up": lambda o, steps: lr.SequentialLR(
        o, [lr.LinearLR(o, total_iters=steps // 8), lr.CosineAnnealingLR(o, steps * 7 // 8)], [steps // 8]
    ),
}


def rates(folder, batch_size, schedule, stop_at=None, each_step=True, only_saves=False):
    """By the epoch and the first example of each batch."""
    weight, found = torch.ones(2, requires_grad=True), {}
    loader = torch.utils.data.DataLoader(range(32), batch_size)
    optimizer = torch.optim.SGD([weight], 0.1, momentum=0.9)
    scheduler = schedule(optimizer, EPOCHS * len(loader))
    with Run(folder, {"weight": weight, "optimizer": optimizer, "scheduler": scheduler}) as run:
        run.ignore("found")
        run.every(lambda step: step == stop_at and run.request_stop(), steps=1, name="stop")
        if only_saves:
            run.save()
            run.request_stop()
        for epoch in run.epochs(EPOCHS):
            for batch in run.batches(loader):
                found[epoch, int(batch[0])] = optimizer.param_groups[0]["lr"]
                optimizer.step()
                if each_step:
                    scheduler.step()
            if not (each_step or run.should_stop()):
                scheduler.step()
    return found


@pytest.mark.parametrize("batch_size", [2, 8])
@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_it_goes_on_from_the_same_place_in_the_data(tmp_path, schedule, batch_size):
    unbroken = rates(tmp_path / "unbroken", batch_size, schedule)
    rates(tmp_path / "edited", 4, schedule, stop_at=12)
    resumed = rates(tmp_path / "edited", batch_size, schedule, stop_at=15)
    resumed |= rates(tmp_path / "edited", batch_size, schedule)
    assert resumed == pytest.approx({place: rate for place, rate in unbroken.items() if place >= (1, 16)})


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_a_save_before_the_first_pass_does_not_cancel_the_move(tmp_path, schedule):
    unbroken = rates(tmp_path / "unbroken", 8, schedule)
    rates(tmp_path / "edited", 4, schedule, stop_at=12)
    assert rates(tmp_path / "edited", 8, schedule, only_saves=True) == {}
    resumed = rates(tmp_path / "edited", 8, schedule)
    assert resumed == pytest.approx({place: rate for place, rate in unbroken.items() if place >= (1, 16)})


def test_one_that_is_stepped_once_an_epoch_keeps_its_count(tmp_path):
    unbroken = rates(tmp_path / "unbroken", 8, SCHEDULES["cosine"], each_step=False)
    rates(tmp_path / "edited", 4, SCHEDULES["cosine"], stop_at=20, each_step=False)
    resumed = rates(tmp_path / "edited", 8, SCHEDULES["cosine"], each_step=False)
    assert resumed == pytest.approx({place: rate for place, rate in unbroken.items() if place >= (2, 16)})


def test_a_resume_at_the_end_of_the_first_pass_gets_no_warning_from_torch(tmp_path):
    rates(tmp_path, 4, SCHEDULES["cosine"], stop_at=8, each_step=False)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert len(rates(tmp_path, 4, SCHEDULES["cosine"], each_step=False)) == 24
