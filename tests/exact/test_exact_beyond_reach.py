"""What no checkpoint can reach is named."""

import functools
import threading

import numpy as np
import pytest
from exact_support import Warnings, assert_exact, through_stops, warning_of

from stepkeeper import Run

torch = pytest.importorskip("torch")


def unrolling(directory, window):
    torch.manual_seed(0)
    cell, hidden = torch.nn.Linear(2, 2), torch.zeros(2)
    optimizer = torch.optim.SGD(cell.parameters(), 0.1)
    with Run(directory, {"cell": cell, "optimizer": optimizer}) as run:
        for step in run.steps(8):
            hidden = cell(hidden if step % window else hidden.detach()).tanh()
            if step % window == window - 1:
                optimizer.zero_grad()
                hidden.sum().backward()
                optimizer.step()
    return cell.weight.tolist()


def test_a_graph_that_spans_steps_is_named_and_one_that_the_next_step_detaches_is_not(tmp_path):
    said = warning_of(functools.partial(unrolling, window=4), tmp_path / "kept")
    assert "keeps an autograd graph from step to step" in said
    assert_exact(tmp_path, functools.partial(unrolling, window=1), strides=[3])


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, noise):
        self.at, self.noise = 0, noise

    def __iter__(self):
        while self.at < 5:
            self.at += 1
            yield self.at + self.noise(())

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def test_workers_that_augment_a_stream_with_a_state_are_named(tmp_path):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def train(directory, noise):
        loader, total = stateful.StatefulDataLoader(Stream(noise), num_workers=1), np.zeros(1)
        with Run(directory, {"total": total}) as run:
            for batch in run.batches(loader):
                total += batch.item()
        return total.item()

    said = warning_of(functools.partial(train, noise=torch.rand), tmp_path / "noisy")
    assert "its workers draw from a global random stream" in said
    assert_exact(tmp_path, functools.partial(train, noise=torch.ones), strides=[4])


def test_dropout_inside_cudnn_is_named(tmp_path, monkeypatch):
    def train(directory):
        with Run(directory, {"model": torch.nn.Sequential(torch.nn.LSTM(2, 2, 2, dropout=0.5))}) as run:
            for _ in run.steps(4):
                pass

    assert_exact(tmp_path, train, strides=[])
    monkeypatch.setattr("stepkeeper._frameworks.torch._flaws._runs_on_cudnn", lambda tensor: True)
    assert "its LSTM has a dropout=" in warning_of(train, tmp_path / "on a GPU")


def test_seeding_inside_the_block_ahead_of_a_loop_of_ones_own_is_named(tmp_path):
    def train(directory):
        with Run(directory, {"w": (weights := torch.zeros(2))}) as run:
            torch.manual_seed(0)
            while run.step < 4:
                weights += torch.randn(2)
                run.end_step()

    def train_guarded(directory):
        with Run(directory, {"w": (weights := torch.zeros(2))}) as run:
            if run.step == 0:
                torch.manual_seed(0)
            while run.step < 4:
                weights += torch.randn(2)
                run.end_step()

    def train_with_own_generators(directory):
        with Run(directory, {"w": (weights := torch.zeros(2))}) as run:
            rng = np.random.default_rng(0)
            data = rng.normal() + torch.randn(2, generator=torch.Generator().manual_seed(0))
            while run.step < 4:
                weights += data
                run.end_step()

    assert "manual_seed at test_exact_beyond_reach.py" in warning_of(train, tmp_path / "seeded")
    with Warnings() as said:
        train_guarded(tmp_path / "guarded")
        train_with_own_generators(tmp_path / "own")
    assert said == []


def test_a_new_optimizer_for_other_parameters_is_named_when_it_is_saved(tmp_path):
    def train(directory):
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD([model.bias])
        with Run(directory, {"model": model, "optimizer": optimizer}, save_every_steps=1) as run:
            for step in run.steps(4):
                if step == 2:
                    optimizer = torch.optim.SGD(model.parameters())
                optimizer.step()

    said = warning_of(train, tmp_path)
    assert "a first group of 2 parameters is new" in said
    assert "add_param_group" in said


@pytest.mark.parametrize("make", [threading.Lock, functools.partial(torch.nn.Linear, 1, 1)])
def test_a_carried_variable_that_cannot_come_back_costs_no_checkpoint_and_no_resume(tmp_path, make):
    def train():
        late, total = None, np.zeros(1)
        with Run(tmp_path, {"total": total}) as run:
            run.carry("late")
            for epoch in run.epochs(4):
                if epoch >= 1 and late is None:
                    late = make()
                for _ in run.batches(range(2)):
                    total += 1
        return total.item()

    with Warnings() as said:
        assert through_stops(train, every=7) == 8
    assert "late at " in said[0]


def test_another_count_of_threads_is_named_at_the_resume(tmp_path):
    def said_by(total):
        with Warnings() as said, Run(tmp_path, {"w": torch.zeros(1)}) as run:
            list(run.steps(total))
        return said

    threads = torch.get_num_threads()
    assert said_by(1) == said_by(2) == []
    try:
        torch.set_num_threads(threads + 1)
        (line,) = said_by(3)
    finally:
        torch.set_num_threads(threads)
    assert line.endswith(f"may round or draw differently: torch's threads {threads} -> {threads + 1}")
