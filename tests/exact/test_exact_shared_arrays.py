"""Arrays that share their memory with one of the state's, and environments that hand them out."""

import collections
import functools
import weakref

import numpy as np
import pytest
from exact_support import assert_exact, warning_of
from numpy.lib.stride_tricks import sliding_window_view

from stepkeeper import Checkpointer, Pickled, Run

torch = pytest.importorskip("torch")


class Corridor:
    """It hands out its own array, and goes on changing that."""

    def __init__(self):
        self.sensors = {"place": np.zeros(1)}

    def reset(self):
        self.sensors["place"] = np.zeros(1)
        return self.sensors["place"]

    def step(self):
        self.sensors["place"] += 1


@pytest.mark.parametrize("episode", [3, 100])
def test_an_array_that_a_variable_shares_with_a_pickled_object_stays_shared(tmp_path, episode):
    def train(directory):
        corridor, total = Corridor(), np.zeros(1)
        seen = corridor.reset()
        with Run(directory, {"corridor": Pickled(corridor), "total": total}) as run:
            for _ in run.epochs(2):
                for _ in run.batches(range(4)):
                    corridor.step()
                    total += seen
                    if seen == episode:
                        seen = corridor.reset()
        return total.item()

    assert assert_exact(tmp_path, train, strides=[1, 3]) == {3: 15, 100: 36}[episode]


class Board:
    """It hands out views of its one array."""

    def __init__(self, zeros):
        self.cells = zeros((4, 3))

    def step(self):
        self.cells += 1
        self.cells[0] += 10


class SavedBoard(Board):
    def state_dict(self):
        return {"cells": self.cells}

    def load_state_dict(self, state):
        self.cells = state["cells"]


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
@pytest.mark.parametrize("kind", [Board, SavedBoard])
def test_a_view_of_an_array_inside_the_state_goes_on_following_it(tmp_path, kind, zeros):
    def train(directory):
        board, total = kind(zeros), zeros(2)
        seen = board.cells[::2, 0]
        with Run(directory, {"board": Pickled(board) if kind is Board else board, "total": total}) as run:
            for step in run.steps(4):
                board.step()
                total += seen
                seen = board.cells[1 - step % 2 :: 2, step % 3]
        return total.tolist()

    assert assert_exact(tmp_path, train, strides=[1, 3]) == [11 + 2 + 33 + 4, 1 + 2 + 3 + 4]


class Slotted:
    __slots__ = ("cells",)


def with_a_buffer(cells):
    module = torch.nn.Module()
    module.register_buffer("cells", cells)
    return module


def in_a_slot(cells):
    holder = Slotted()
    holder.cells = cells
    return Pickled(holder)


VIEWS = {
    "of a module's buffer": (lambda: with_a_buffer(torch.zeros(2, 3)), lambda cells: cells[1]),
    "of a slot": (lambda: in_a_slot(np.zeros((2, 3))), lambda cells: cells[1]),
    "detached": (lambda: with_a_buffer(torch.zeros(2, 3)), lambda cells: cells.detach()),
    "in numpy": (lambda: with_a_buffer(torch.zeros(2, 3)), lambda cells: cells.numpy()[:, ::-2]),
    "in torch": (lambda: in_a_slot(np.zeros((2, 3))), lambda cells: torch.from_numpy(cells)[:, 1]),
    "of a transposed one": (lambda: with_a_buffer(torch.zeros(2, 3).T), lambda cells: cells[1]),
    "of another dtype": (lambda: with_a_buffer(torch.zeros(3, dtype=torch.cfloat)), lambda cells: cells.real),
    "sliding": (
        lambda: in_a_slot(np.zeros(4)),
        lambda cells: sliding_window_view(cells, 2),
    ),
}


@pytest.mark.parametrize(("build", "view"), VIEWS.values(), ids=VIEWS)
def test_so_does_any_other_kind_of_view(tmp_path, build, view):
    def train(directory):
        entry, total = build(), np.zeros(1)
        holder = getattr(entry, "value", entry)
        seen = view(holder.cells)
        with Run(directory, {"holder": entry, "total": total}) as run:
            for _ in run.steps(3):
                holder.cells += 1
                total += float(seen.mean())
                seen = view(holder.cells)
        return total.item()

    assert assert_exact(tmp_path, train, strides=[1]) == 1 + 2 + 3


def test_an_empty_view_in_the_state_is_not_taken_for_its_whole_array(tmp_path):
    def train(directory):
        data = np.zeros(1_000_000)
        queue = {"pending": data[:0]}
        with Run(directory, {"queue": Pickled(queue)}) as run:
            for _ in run.steps(2):
                data = data + 1
                queue["pending"] = data[:0]
        return data.sum()

    assert assert_exact(tmp_path, train, strides=[1]) == 2_000_000


def test_what_an_object_holds_beside_its_state_fails_no_save(tmp_path):
    board = SavedBoard(np.zeros)
    board.owner = weakref.proxy(Board(np.zeros))
    board.sparse = torch.eye(2).to_sparse()

    def loss(weights):
        board.inner = weights.detach() * 2
        return weights.sum()

    carried = torch.zeros(2)
    with Run(tmp_path, {"board": board}) as run:
        for _ in run.steps(2):
            carried = carried + torch.func.grad(loss)(torch.ones(2))
            board.helper = weakref.proxy(Board(np.zeros))
    assert Checkpointer(tmp_path / "checkpoints").steps() == [2]


Observation = collections.namedtuple("Observation", "place")


class Walkers:
    """A vector environment. `wrap` says in what it hands out the view of its buffer."""

    def __init__(self, wrap):
        self.rng, self.wrap = np.random.default_rng(0), wrap
        self.buffer, self.clock = np.zeros((2, 3)), np.zeros(2)
        self.place = self.buffer[:, :2]

    def reset(self):
        self.buffer[:] = self.rng.normal(size=(2, 3))
        return self.wrap(self.place)

    def step(self):
        self.buffer[:] += self.rng.normal(size=(2, 3))
        self.clock += 1
        return self.wrap(self.place)

    def state_dict(self):
        return {"buffer": self.buffer, "clock": self.clock, "rng": self.rng.bit_generator.state}

    def load_state_dict(self, state):
        self.buffer[:], self.clock[:] = state["buffer"], state["clock"]
        self.rng.bit_generator.state = state["rng"]


WRAPPINGS = {
    "bare": (lambda view: view[:], lambda seen: seen),
    "its own attribute": (lambda view: view, lambda seen: seen),
    "in a dict": (lambda view: {"place": view[:]}, lambda seen: seen["place"]),
    "in a named tuple": (lambda view: Observation(view[:]), lambda seen: seen.place),
}


def walking(directory, wrapping="bare", entry=lambda each: each, lists=(), resets_above_pass=False):
    wrap, unwrap = WRAPPINGS[wrapping]
    walkers, total = Walkers(wrap), np.zeros(1)
    seen = walkers.reset()
    known = {"walkers": entry(walkers), "seen": seen}
    with Run(directory, {"total": total} | {name: known[name] for name in lists}) as run:
        for epoch in run.epochs(2):
            if resets_above_pass and epoch:
                seen = walkers.reset()
            for _ in run.batches(range(3)):
                following = walkers.step()
                total += unwrap(seen).sum()
                seen = following
    return total.item()


@pytest.mark.parametrize("lists", [["walkers"], ["seen", "walkers"]], ids=["unlisted", "listed"])
@pytest.mark.parametrize("entry", [Pickled, lambda each: each], ids=["pickled", "state_dict"])
@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_an_observation_goes_on_following_its_environments_buffer(tmp_path, wrapping, entry, lists):
    train = functools.partial(walking, wrapping=wrapping, entry=entry, lists=lists)
    assert_exact(tmp_path / "plain", train, strides=[1])
    assert_exact(tmp_path / "reset", functools.partial(train, resets_above_pass=True), strides=[1])


def test_an_environment_outside_the_state_is_named_although_one_attribute_is_saved(tmp_path):
    assert '"walkers": walkers,' in warning_of(walking, tmp_path)


@pytest.mark.parametrize("entry", [Pickled, lambda each: each], ids=["pickled", "state_dict"])
def test_a_reset_inside_the_block_is_named(tmp_path, entry):
    def train(directory):
        walkers = Walkers(np.copy)
        with Run(directory, {"walkers": entry(walkers)}) as run:
            walkers.reset()
            for _ in run.steps(3):
                walkers.step()

    assert "walkers at the block's start: written to before the loop" in warning_of(train, tmp_path)
