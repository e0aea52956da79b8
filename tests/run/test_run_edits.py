"""Restarting a program that was edited."""

import argparse
import contextlib
import dataclasses
import functools
import math
import random
import time
import uuid
from pathlib import Path

import numpy as np
import pytest
from cli_support import command, status_of
from exact_support import Warnings

from stepkeeper import Checkpointer, CheckpointError, Run, SignatureMismatchError

torch = pytest.importorskip("torch")
lr = torch.optim.lr_scheduler


def warm_cosine(step, *, total):
    return min((step + 1) / 3, 1) * (1 + math.cos(math.pi * step / total)) / 2


class Decay:
    def __init__(self, length):
        self.length = length

    def __call__(self, step):
        return 1 / (1 + step / self.length)


def sequential(optimizer, n):
    parts = [lr.LinearLR(optimizer, 0.1, total_iters=n // 4), lr.CosineAnnealingLR(optimizer, n)]
    return lr.SequentialLR(optimizer, parts, [n // 4])


# Each is built for a total of n steps.
SCHEDULERS = {
    "lambda": lambda o, n: lr.LambdaLR(o, lambda step: 1 - step / (n + 1)),
    "partial": lambda o, n: lr.LambdaLR(o, functools.partial(warm_cosine, total=n)),
    "callable": lambda o, n: lr.LambdaLR(o, Decay(n)),
    "multiplicative": lambda o, n: lr.MultiplicativeLR(o, lambda step: 1 - 1 / n),
    "step": lambda o, n: lr.StepLR(o, n // 4),
    "multistep": lambda o, n: lr.MultiStepLR(o, [n // 2, n - 2]),
    "constant": lambda o, n: lr.ConstantLR(o, 0.5, n // 2),
    "linear": lambda o, n: lr.LinearLR(o, total_iters=n),
    "exponential": lambda o, n: lr.ExponentialLR(o, 1 - 1 / n),
    "polynomial": lambda o, n: lr.PolynomialLR(o, n, 2),
    "cosine": lambda o, n: lr.CosineAnnealingLR(o, n, 1e-3),
    "restarts": lambda o, n: lr.CosineAnnealingWarmRestarts(o, n // 4, 2),
    "cyclic": lambda o, n: lr.CyclicLR(o, 0.01, 0.1, n // 2),
    "one cycle": lambda o, n: lr.OneCycleLR(o, 0.1, n),
    "sequential": sequential,
    "chained": lambda o, n: lr.ChainedScheduler([lr.ConstantLR(o, 0.5, n // 2), lr.ExponentialLR(o, 0.9)]),
    "swa": lambda o, n: torch.optim.swa_utils.SWALR(o, 0.01, n),
}


def train(
    folder, total, schedule=None, rate=0.1, kind=torch.optim.Adam, tick=lambda each: each.step(), **more
):
    """The settings of both groups at each step that this attempt takes."""
    weights = [torch.ones(2, requires_grad=True) for _ in range(2)]
    optimizer = kind([{"params": weights[:1]}, {"params": weights[1:], "lr": rate / 2}], rate, **more)
    state = {"weights": weights, "optimizer": optimizer}
    if schedule:
        state["scheduler"] = schedule(optimizer, total)
    seen = {}
    with Run(folder, state) as run:
        run.ignore("seen")
        for step in run.steps(total):
            seen[step] = [(float(g["lr"]), g.get("betas"), g["weight_decay"]) for g in optimizer.param_groups]
            optimizer.zero_grad()
            sum(each.square().sum() for each in weights).backward()
            optimizer.step()
            if schedule:
                tick(state["scheduler"])
    return seen


def from_step(seen, first):
    return {step: each for step, each in seen.items() if step >= first}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_longer_schedule_and_a_new_rate_go_on_as_if_they_had_always_been_so(tmp_path, name):
    schedule = SCHEDULERS[name]
    train(tmp_path / "edited", 12, schedule)
    for first, total, rate in (12, 20, 0.1), (20, 28, 0.3):
        with Warnings() as said:
            seen = train(tmp_path / "edited", total, schedule, rate)
        assert seen == from_step(train(tmp_path / f"always-{total}", total, schedule, rate), first)
        assert len(said) == 1
        assert f"new settings apply from step {first}: " in said[0]


@pytest.mark.parametrize("name", [*SCHEDULERS, "plateau", "by hand"])
def test_an_unchanged_program_hears_nothing_and_keeps_its_rates(tmp_path, name):
    def halve(scheduler):
        scheduler.optimizer.param_groups[0]["lr"] /= 2

    schedule = SCHEDULERS.get(name, lambda o, n: lr.ReduceLROnPlateau(o, patience=0))
    tick = {"plateau": lambda each: each.step(1.0), "by hand": halve}.get(name, lambda each: each.step())
    attempt = functools.partial(train, schedule=lambda o, n: schedule(o, 12), tick=tick)
    with Warnings() as said:
        seen = attempt(tmp_path / "a", 4) | attempt(tmp_path / "a", 8) | attempt(tmp_path / "a", 12)
    assert (seen, said) == (attempt(tmp_path / "b", 12), [])


@pytest.mark.parametrize(
    ("first", "second"), [("step", "lambda"), ("sequential", "cosine"), ("lambda", "one cycle")]
)
def test_another_kind_of_scheduler_takes_over_at_the_same_step(tmp_path, first, second):
    train(tmp_path / "a", 8, SCHEDULERS[first])
    assert train(tmp_path / "a", 12, SCHEDULERS[second]) == from_step(
        train(tmp_path / "b", 12, SCHEDULERS[second]), 8
    )


def test_a_lambda_whose_code_was_edited_applies_at_once(tmp_path, caplog):
    train(tmp_path, 3, lambda o, n: lr.LambdaLR(o, lambda step: 1 / (step + 1)), rate=1.0)
    assert (
        train(tmp_path, 4, lambda o, n: lr.LambdaLR(o, lambda step: 1 / (step + 5)), rate=1.0)[3][0][0]
        == 1 / 8
    )
    assert "scheduler code changed; the learning rate is now 0.125" in caplog.text


def test_a_scheduler_may_be_added_and_dropped(tmp_path):
    train(tmp_path / "a", 4)
    fresh = train(tmp_path / "b", 8, SCHEDULERS["one cycle"])
    assert list(train(tmp_path / "a", 8, SCHEDULERS["one cycle"]).values()) == list(fresh.values())[:4]
    assert train(tmp_path / "a", 9)[8] == train(tmp_path / "c", 1)[0]


def test_reductions_on_a_plateau_are_kept_under_a_new_rate_and_patience(tmp_path):
    def attempt(total, rate, patience):
        schedule = lambda o, n: lr.ReduceLROnPlateau(o, factor=0.5, patience=patience)  # noqa: E731
        return [
            each[0][0] for each in train(tmp_path, total, schedule, rate, tick=lambda s: s.step(1.0)).values()
        ]

    assert attempt(3, 1.0, 0) == [1, 1, 0.5]
    assert attempt(8, 0.5, 1) == [0.125, 0.125, 0.0625, 0.0625, 0.03125]


def test_warm_restarts_go_on_from_a_fraction_of_an_epoch(tmp_path):
    def tick(scheduler):
        scheduler.step(scheduler.last_epoch + scheduler.T_cur % 1 + 0.25)

    attempt = functools.partial(train, schedule=SCHEDULERS["restarts"], tick=tick)
    attempt(tmp_path / "a", 14)
    assert attempt(tmp_path / "a", 20) == from_step(attempt(tmp_path / "b", 20), 14)


@pytest.mark.parametrize(
    ("kind", "edit"),
    [
        (torch.optim.AdamW, {"weight_decay": 0.3, "betas": (0.8, 0.9)}),
        (torch.optim.Adam, {"amsgrad": True}),
        (torch.optim.RMSprop, {"momentum": 0.9, "centered": True}),
        (torch.optim.SGD, {"momentum": 0.9, "rate": 0.2}),
    ],
)
def test_an_optimizers_new_settings_apply_and_are_told_once(tmp_path, kind, edit):
    train(tmp_path / "a", 3, kind=kind)
    with Warnings() as said:
        seen = train(tmp_path / "a", 5, kind=kind, **edit) | train(tmp_path / "a", 7, kind=kind, **edit)
    assert seen == from_step(train(tmp_path / "b", 7, kind=kind, **edit), 3)
    assert len(said) == 1
    assert all(name.replace("rate", "lr") in said[0] for name in edit)


def test_a_rate_that_is_a_tensor_takes_an_edit(tmp_path):
    attempt = functools.partial(train, schedule=SCHEDULERS["cosine"])
    attempt(tmp_path / "a", 4, rate=torch.tensor(0.1))
    expected = from_step(attempt(tmp_path / "b", 8, rate=torch.tensor(0.2)), 4)
    assert attempt(tmp_path / "a", 8, rate=torch.tensor(0.2)) == expected


def test_a_schedule_that_ends_before_the_saved_step_is_refused_and_nothing_is_lost(tmp_path):
    train(tmp_path, 12, SCHEDULERS["one cycle"])
    with pytest.raises(CheckpointError, match="cannot be taken to step 12"):
        train(tmp_path, 8, SCHEDULERS["one cycle"])
    assert list(train(tmp_path, 13, SCHEDULERS["one cycle"])) == [12]


def test_an_edit_in_mid_epoch_outlasts_the_code_above_the_batches_and_a_group_that_was_added(tmp_path):
    def attempt(folder, rate, last):
        model, seen = torch.nn.Linear(1, 1), {}
        optimizer = torch.optim.SGD([model.weight], rate)
        scheduler = lr.ExponentialLR(optimizer, 0.5)
        with Run(folder, {"model": model, "optimizer": optimizer, "scheduler": scheduler}) as run:
            run.ignore("seen")
            for _ in run.epochs(2):
                run.log(rate=scheduler.get_last_lr()[0])
                for _ in run.batches(range(4)):
                    if run.step == 1:
                        optimizer.add_param_group({"params": [model.bias], "lr": 8.0})
                    seen[run.step] = [group["lr"] for group in optimizer.param_groups]
                    optimizer.step()
                    scheduler.step()
                    if run.step == last:
                        run.request_stop()
        return seen

    attempt(tmp_path / "a", 1.0, last=1)
    seen = attempt(tmp_path / "a", 4.0, last=2) | attempt(tmp_path / "a", 4.0, last=None)
    assert seen == from_step(attempt(tmp_path / "b", 4.0, last=None), 2)


@pytest.mark.parametrize("as_rate", [float, torch.tensor])
@pytest.mark.parametrize("is_scheduled", [False, True])
def test_a_group_that_was_added_with_no_rate_of_its_own_takes_the_edit(tmp_path, as_rate, is_scheduled):
    def attempt(folder, rate, total):
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD([model.weight], as_rate(rate))
        scheduler = lr.StepLR(optimizer, 3, 0.5 if is_scheduled else 1)
        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler if is_scheduled else None}
        with Run(folder, state) as run:
            for step in run.steps(total):
                if step == 0:
                    optimizer.add_param_group({"params": [model.bias]})
                optimizer.step()
                if is_scheduled:
                    scheduler.step()
        return [float(group["lr"]) for group in optimizer.param_groups]

    attempt(tmp_path, 1.0, total=2)
    assert attempt(tmp_path, 4.0, total=4) == [2 if is_scheduled else 4] * 2


def test_an_optimizer_that_this_process_has_trained_is_not_taken_for_an_edited_one(tmp_path):
    def attempt(optimizer, total, fails_at=None):
        with (
            contextlib.suppress(ZeroDivisionError),
            Run(tmp_path, {"o": optimizer}, save_every_steps=2) as run,
        ):
            for step in run.steps(total):
                optimizer.param_groups[0]["lr"] /= 2 * (step != fails_at)
        return optimizer.param_groups[0]["lr"]

    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    assert attempt(optimizer, 4, fails_at=3) == 1 / 8
    assert attempt(optimizer, 4) == 1 / 16
    assert attempt(torch.optim.SGD([torch.zeros(1)], 1.0), 5) == 1 / 32


def test_accelerates_wrappers_take_an_edit(tmp_path):
    accelerate = pytest.importorskip("accelerate")

    def attempt(folder, total):
        optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
        prepared = accelerate.Accelerator(cpu=True).prepare(optimizer, lr.CosineAnnealingLR(optimizer, total))
        with Run(folder, dict(zip("os", prepared, strict=True))) as run:
            for _ in run.steps(total - 1):
                for each in prepared:
                    each.step()
        return optimizer.param_groups[0]["lr"]

    attempt(tmp_path / "a", 5)
    assert attempt(tmp_path / "a", 9) == attempt(tmp_path / "b", 9)


def count(folder, state, total, **options):
    """What this attempt was told."""
    with Warnings() as said, Run(folder, state, **options) as run:
        for _ in run.steps(total):
            pass
    return said


def test_a_name_that_is_added_starts_from_the_programs_value(tmp_path):
    count(tmp_path, {"w": np.ones(2)}, 2)
    state = {"w": np.zeros(2), "best": 9.0, "model": torch.nn.Linear(1, 1)}
    (line,) = count(tmp_path, state, 3)
    assert "['best', 'model'] is new" in line
    assert (state["w"].tolist(), state["best"]) == ([1, 1], 9)
    assert count(tmp_path, state, 4) == []


def test_a_name_that_is_dropped_is_left_out_and_its_last_checkpoint_stays(tmp_path):
    teacher = torch.nn.Linear(1, 1)
    teacher(torch.ones(1)).backward()
    count(tmp_path, {"w": np.ones(2), "teacher": teacher, "n": 1}, 2)
    state = {"w": np.zeros(2)}
    (line,) = count(tmp_path, state, 6, keep=1, save_every_steps=1)
    assert "['teacher', 'n'] is left out, so step 2" in line
    assert list(state) == ["w"]
    assert count(tmp_path, state, 8, keep=1, save_every_steps=1) == []
    assert Checkpointer(tmp_path / "checkpoints").steps() == [2, 8]


def test_a_name_that_training_has_added_is_not_taken_for_a_dropped_one(tmp_path):
    for total in (1, 2, 3):
        with Warnings() as said, Run(tmp_path, {"w": 0}) as run:
            for _ in run.steps(total):
                run.state["late"] = run.state.get("late", 0) + 1
        assert (run.state["late"], said) == (total, [])


@pytest.mark.parametrize(("first", "second"), [({"w": 1}, {"v": 1}), ({"w": 1}, {}), ({}, {"w": np.ones(1)})])
def test_a_checkpoint_of_which_nothing_fits_is_refused(tmp_path, first, second):
    count(tmp_path, first, 2)
    with pytest.raises(SignatureMismatchError, match="nothing of the checkpoint"):
        count(tmp_path, second, 3)


@dataclasses.dataclass
class Config:
    width: int
    data: dict


def test_an_edit_that_the_checkpoint_overrides_is_named_once_and_a_new_key_stays(tmp_path):
    def state(rate, width, model, **more):
        config = Config(width, {"model": model, **more})
        return {"args": argparse.Namespace(lr=rate, out=Path("out")), "config": config, "best": math.nan}

    count(tmp_path, state(0.1, 1_000_000, "resnet18"), 1)
    (line,) = count(tmp_path, edited := state(3e-4, 2_500_000, "resnet34", crop=32), 2)
    assert "state['args']['lr'] is 0.1, not 0.0003" in line
    assert "state['config']['width'] is 1000000, not 2500000" in line
    assert "state['config']['data']['model'] is 'resnet18', not 'resnet34'" in line
    assert edited["config"] == Config(1_000_000, {"model": "resnet18", "crop": 32})
    assert count(tmp_path, state(3e-4, 2_500_000, "resnet34", crop=32), 3) == []


def test_an_edit_to_a_carried_variable_is_named(tmp_path):
    def attempt(rate, total):
        with Warnings() as said, Run(tmp_path, {"w": 0}) as run:
            began, last = time.time(), run.step  # noqa: F841
            run.carry("rate", "began", "last")
            for _ in run.steps(total):
                rate /= 2
        return rate, said

    assert attempt(8.0, 1) == (4, [])
    assert attempt(8.0, 2) == (2, ["stepkeeper: taken from the checkpoint: began"])
    rate, (line, _) = attempt(1.0, 3)
    assert rate == 1
    assert "rate is 2.0, not 1.0" in line


def test_what_is_made_anew_at_each_start_comes_from_the_checkpoint_and_is_only_listed(tmp_path):
    def state(start):
        draws = random.Random(start)
        made = {"tracker": uuid.UUID(int=draws.getrandbits(128)).hex, "seed": draws.getrandbits(32)}
        made |= {
            "began": 1.8e9 + draws.random() * 1e4,
            "out": f"out/2027-01-0{start}_10-00",
            "run_id": "ab" * start,
        }
        return {**made, "args": argparse.Namespace(**made), "rng": np.random.default_rng()}

    count(tmp_path, first := state(1), 1)
    (line,) = count(tmp_path, second := state(2), 2)
    assert line.startswith("stepkeeper: taken from the checkpoint: state['tracker'], state['seed'], ")
    assert second["args"] == first["args"]
    assert second["tracker"] == first["tracker"]


def test_a_checkpoint_of_release_0_1_wins_over_an_edit_and_says_so(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("stepkeeper._run._saved_state.RunState", lambda built, **own: own)
        train(tmp_path, 4, SCHEDULERS["cosine"])
    with Warnings() as said:
        assert train(tmp_path, 5, SCHEDULERS["cosine"])[4][0][0] == pytest.approx(1e-3)
    assert "the T_max of scheduler is 4, not 5" in said[0]


def test_a_finished_run_says_that_it_has_nothing_to_do(tmp_path):
    assert count(tmp_path, {"w": 0}, 3) == []
    with Warnings(routine="stepkeeper: resumed .*") as said, Run(tmp_path, {"w": 0}) as run:
        list(run.steps(3))
    (line,) = said
    assert "nothing to do: the run has reached its total at step 3" in line
    assert f"To start afresh, choose another directory, or move {tmp_path} away" in line
    with Warnings(routine="stepkeeper: resumed .*") as said:
        with Run(tmp_path, {"w": 0}):
            pass  # only to load it
        with Run(tmp_path, {"w": 0}) as run:
            list(run.steps(4))
    assert said == []


def test_an_empty_state_is_never_called_saved(tmp_path, caplog):
    with Run(tmp_path) as run:
        run.end_step()
        run.request_stop()
    assert "the state is empty" in caplog.text
    assert "saved" not in caplog.text.replace(str(tmp_path), "")
    assert "1 (the state is empty" in command("status", tmp_path).stdout
    assert status_of(tmp_path)["step"] == 1


def test_beside_a_plateau_a_schedule_takes_its_edit_and_the_reductions_stay(tmp_path):
    def attempt(folder, total, length):
        optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
        warm_up, plateau = (
            lr.LinearLR(optimizer, 0.1, total_iters=length),
            lr.ReduceLROnPlateau(optimizer, patience=0),
        )
        with Run(folder, {"optimizer": optimizer, "warm_up": warm_up, "plateau": plateau}) as run:
            for step in run.steps(total):
                optimizer.step(), warm_up.step(), plateau.step(-step if step != 2 else 9)
        return optimizer.param_groups[0]["lr"]

    attempt(tmp_path, 5, length=10)
    assert attempt(tmp_path, 25, length=20) == pytest.approx(0.01)


def test_a_group_that_training_has_added_follows_a_longer_schedule_up_from_zero(tmp_path):
    def attempt(total, last):
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD([model.weight], 0.1)
        scheduler = lr.CosineAnnealingLR(optimizer, total)
        with Run(tmp_path, {"model": model, "optimizer": optimizer, "scheduler": scheduler}) as run:
            for step in run.steps(last):
                if step == 2:
                    optimizer.add_param_group({"params": [model.bias]})
                optimizer.step(), scheduler.step()
        return [group["lr"] for group in optimizer.param_groups]

    assert attempt(10, 10) == [0, 0]
    assert attempt(40, 20) == pytest.approx([0.05, 0.05])


def test_what_a_schedules_function_does_not_read_or_has_yet_to_get_is_no_edit(tmp_path):
    class Trainer:
        def __init__(self):
            self.name, self.decay = uuid.uuid4().hex[: random.randrange(5, 30)], 0.5

        def factor(self, step):
            return self.decay

    def late(optimizer, _):
        began = time.time()
        scheduler = lr.LambdaLR(optimizer, lambda step: 1 if began else total)
        return scheduler
        total = 1

    for name, schedule in {
        "method": lambda o, n: lr.MultiplicativeLR(o, Trainer().factor),
        "late": late,
    }.items():
        with Warnings() as said:
            train(tmp_path / name, 2, schedule), train(tmp_path / name, 4, schedule)
        assert said == []


def test_a_rate_that_is_drawn_at_each_start_stays_and_one_that_is_worked_out_applies(tmp_path):
    first, second = (10 ** random.Random(seed).uniform(-4, -1) for seed in (1, 2))
    train(tmp_path, 1, rate=first)
    with Warnings() as said:
        assert train(tmp_path, 2, rate=second)[1][0][0] == first
    assert "looks drawn at random" in said[0]
    assert train(tmp_path, 3, rate=first * 3**0.5)[2][0][0] == first * 3**0.5


@pytest.mark.parametrize(
    ("key", "old", "new"),
    [
        ("model_id", "bert", "roberta"),
        ("max_time", 60, 600),
        ("tokens", 2**27, 2**28),
        ("rate", *np.float32([0.1, 0.3])),
    ],
)
def test_everyday_edits_are_not_taken_for_values_that_are_made_anew(tmp_path, key, old, new):
    count(tmp_path, {key: old}, 1)
    assert f"state[{key!r}] is " in count(tmp_path, {key: new}, 2)[0]


def test_keys_that_are_added_at_any_depth_start_from_the_programs_value(tmp_path):
    count(tmp_path, {"parts": [{"w": np.ones(1)}]}, 1)
    count(tmp_path, state := {"parts": [{"w": np.zeros(1), "b": np.full(1, 2), "n": 3}]}, 2)
    assert state == {"parts": [{"w": 1, "b": 2, "n": 3}]}


def test_a_fork_keeps_the_path_that_leads_to_its_own_directory(tmp_path):
    count(tmp_path / "a", {"args": argparse.Namespace(output=str(tmp_path / "a"))}, 1)
    command("fork", tmp_path / "a", tmp_path / "b")
    assert count(tmp_path / "b", {"args": (args := argparse.Namespace(output=str(tmp_path / "b")))}, 2) == []
    assert args.output == str(tmp_path / "b")


def test_a_hyperparameter_in_optaxs_state_is_named_beside_a_random_key(tmp_path):
    jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")

    def state(rate):
        return {"key": jax.random.key(0), "moments": optax.inject_hyperparams(optax.sgd)(rate).init(1.0)}

    count(tmp_path, state(0.1), 1)
    assert "['learning_rate'] is 0.1, not 0.001" in count(tmp_path, state(0.001), 2)[0]
