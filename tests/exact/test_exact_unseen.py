"""What a loop changes where its own source does not show it: in the state's objects, and in hooks."""

import functools

import numpy as np
import pytest
from exact_support import Warnings, assert_exact, warning_of

from stepkeeper import Checkpointer, Pickled, Run

torch = pytest.importorskip("torch")


def seeded():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 1))
    return model, torch.optim.SGD(model.parameters(), 0.05)


def take_step(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(2, 3)).square().mean().backward()
    optimizer.step()


class Average:
    """Its `state_dict` forgets the count and the peak."""

    def __init__(self):
        self.mean, self.peak, self.count = np.zeros(1), np.zeros(1), 0

    def add(self, value):
        self.count += 1
        self.mean += (value - self.mean) / self.count
        self.peak = np.maximum(self.peak, value)

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]


class SavesItsVars(Average):
    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class SavesThroughProperties(Average):
    @property
    def rest(self):
        return self.peak, self.count

    @rest.setter
    def rest(self, values):
        self.peak, self.count = values

    def state_dict(self):
        return super().state_dict() | {"rest": self.rest}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.rest = state["rest"]


def averaging(directory, kind=Average, carried=(), wrap=lambda each: each):
    average = kind()
    with Run(directory, {"average": wrap(average)}) as run:
        run.carry(*carried)
        for step in run.steps(5):
            average.add(9 - step)
    return average.mean.item(), average.peak.item(), average.count


def test_a_number_that_a_state_dict_leaves_out_is_named_and_an_array_is_saved(tmp_path):
    assert 'run.carry("average.count")' in warning_of(averaging, tmp_path / "warned")
    heeded = functools.partial(averaging, carried=["average.count"])
    assert assert_exact(tmp_path, heeded, strides=[2]) == (7, 9, 5)


def add_to(average, value):
    average.add(value)


def averaging_by_key(directory, kind=Average, carried=()):
    state = {"mean": kind(), "aliased": kind(), "passed": kind()}
    with Run(directory, state) as run:
        run.carry(*carried)
        for step in run.steps(5):
            state["mean"].add(9 - step)
            alias = state["aliased"]
            alias.add(1)
            add_to(state["passed"], step)
    return [(each.mean.item(), each.peak.item(), each.count) for each in state.values()]


def test_so_is_that_of_an_object_which_the_loop_reaches_only_by_its_key(tmp_path):
    assert 'run.carry("mean.count", "aliased.count", "passed.count")' in warning_of(
        averaging_by_key, tmp_path / "warned"
    )
    heeded = functools.partial(averaging_by_key, carried=["mean.count", "aliased.count", "passed.count"])
    assert assert_exact(tmp_path / "heeded", heeded, strides=[2]) == [(7, 9, 5), (1, 1, 5), (2, 4, 5)]
    assert_exact(tmp_path / "whole", functools.partial(averaging_by_key, kind=SavesItsVars), strides=[2])


@pytest.mark.parametrize(
    "options", [{"kind": SavesItsVars}, {"kind": SavesThroughProperties}, {"wrap": Pickled}]
)
def test_nothing_is_named_of_an_object_that_is_saved_whole(tmp_path, options):
    assert_exact(tmp_path, functools.partial(averaging, **options), strides=[2])


def test_what_an_optimizer_of_ones_own_keeps_beside_its_state_is_named(tmp_path):
    class Wrapping(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})
            self.base, self.count = torch.optim.Adam(self.param_groups), 0

        def step(self):
            self.count += 1
            self.state["calls"] = self.count
            self.base.step()

    def train(directory):
        model, _ = seeded()
        optimizer = Wrapping(model.parameters())
        with Run(directory, {"model": model, "optimizer": optimizer}) as run:
            for _ in run.steps(4):
                take_step(model, optimizer)

    said = warning_of(train, tmp_path)
    assert 'run.carry("optimizer.count")' in said
    assert '    "optimizer.base": optimizer.base,\n' in said


def test_an_array_that_only_a_hook_keeps_is_saved(tmp_path):
    def train(directory):
        (model, optimizer), center = seeded(), torch.zeros(3)

        def recenter(module, inputs, output):
            return output - center.lerp_(output.detach().mean(0), 0.1)

        model[0].register_forward_hook(recenter)
        with Run(directory, {"model": model, "optimizer": optimizer}) as run:
            for _ in run.steps(5):
                take_step(model, optimizer)
        return model[1].weight.tolist()

    assert_exact(tmp_path, train, strides=[2])


def test_a_few_elements_that_numpy_changes_in_a_large_array_are_saved(tmp_path):
    def train(directory):
        counts = np.zeros(100_000)
        with Run(directory, {"other": np.zeros(1)}) as run:
            for _ in run.steps(4):
                np.add.at(counts, [5], 1)
        return counts[5]

    assert assert_exact(tmp_path, train, strides=[2]) == 4


def reading_below_the_batch_loop(run, model, optimizer, norms):
    for _ in run.epochs(2):
        for _ in run.batches(range(2)):
            take_step(model, optimizer)
        norms.append(model[0].weight.grad.norm().item())


def reading_in_a_job(run, model, optimizer, norms):
    run.every(lambda step: norms.append(model[0].weight.grad.norm().item()), epochs=1)
    for _ in run.epochs(2):
        for _ in run.batches(range(2)):
            take_step(model, optimizer)


def reading_before_the_next_backward_pass(run, model, optimizer, norms):
    for step in run.steps(3):
        if step:
            norms.append(model[0].weight.grad.norm().item())
        take_step(model, optimizer)


def reading_in_the_same_step(run, model, optimizer, norms):
    for _ in run.epochs(2):
        for _ in run.batches(range(2)):
            take_step(model, optimizer)
            norms.append(model[0].weight.grad.norm().item())


@pytest.mark.parametrize(
    "loop",
    [
        reading_below_the_batch_loop,
        reading_in_a_job,
        reading_before_the_next_backward_pass,
        reading_in_the_same_step,
    ],
)
def test_used_gradients_are_stored_only_if_they_are_read_after_their_step(tmp_path, loop):
    def train(directory):
        (model, optimizer), norms = seeded(), []
        with Run(directory, {"model": model, "optimizer": optimizer, "norms": norms}) as run:
            loop(run, model, optimizer, norms)
        return norms

    assert all(assert_exact(tmp_path, train, strides=[1]))
    stored = [key for key in Checkpointer(tmp_path / "unbroken/checkpoints").signature() if "pending" in key]
    assert bool(stored) == (loop is not reading_in_the_same_step)


def test_an_edit_to_a_scheduler_that_is_carried_is_named(tmp_path):
    def said_by(total, length):
        model, optimizer = seeded()
        with Warnings() as said, Run(tmp_path, {"model": model, "optimizer": optimizer}) as run:
            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, length)
            run.carry("scheduler")
            for _ in run.steps(total):
                take_step(model, optimizer)
                scheduler.step()
        return "".join(said)

    assert said_by(2, length=4) == said_by(4, length=4) == ""
    assert "scheduler['T_max'] is 4, not 8" in said_by(8, length=8)
