"""`Pickled`: restored in place, and the only way by which a checkpoint's bytes are unpickled."""

import collections
import threading

import numpy as np
import pytest
from checkpoint_support import exact
from click.testing import CliRunner

from stepkeeper import Checkpointer, Pickled, SignatureMismatchError, UnstorableError
from stepkeeper._cli import main

UNPICKLED = []


class World:
    def __init__(self, rng=None):
        self.position, self.rng, self.lock = np.zeros(2), rng, threading.Lock()
        self.reward = lambda: 1
        self.itself = self


class Telltale:
    def __setstate__(self, state):
        UNPICKLED.append(state)

    def __getstate__(self):
        return "loaded"


def round_trip(directory, saved, live):
    with Checkpointer(directory) as checkpointer:
        checkpointer.save(1, saved)
        checkpointer.restore(live)


def test_it_is_restored_in_place_and_keeps_what_belongs_to_the_process(tmp_path):
    saved, live = World(), World()
    saved.position, saved.log = np.arange(100_000.0), ["started"]
    lock, reward = live.lock, live.reward
    round_trip(tmp_path, {"world": Pickled(saved)}, {"world": Pickled(live)})
    assert (live.position[-1], live.log, live.position.flags.writeable) == (99_999, ["started"], True)
    assert (live.lock, live.reward, live.itself) == (lock, reward, live)


def test_what_it_shares_with_the_state_stays_shared(tmp_path):
    def build():
        world = World(np.random.default_rng(0))
        return {"world": Pickled(world), "rng": world.rng, "position": world.position, "seen": None}

    saved, live = build(), build()
    saved["position"] += saved["rng"].random()
    saved["seen"] = saved["world"].value.seen = np.ones(3)
    round_trip(tmp_path, saved, live)
    world = live["world"].value
    assert (world.rng is live["rng"], world.position is live["position"]) == (True, True)
    assert (world.position.tolist(), world.seen.tolist()) == (saved["position"].tolist(), [1, 1, 1])


def test_a_parameter_of_a_listed_model_is_not_copied(tmp_path):
    torch = pytest.importorskip("torch")
    models = [torch.nn.Linear(1, 1) for _ in range(2)]
    saved, live = ({"model": model, "helper": Pickled(World(model.weight))} for model in models)
    round_trip(tmp_path, saved, live)
    assert live["helper"].value.rng is models[1].weight


def test_a_container_is_refilled(tmp_path):
    live = collections.deque([9], maxlen=2)
    round_trip(tmp_path, {"buffer": Pickled(collections.deque([1, 2], maxlen=2))}, {"buffer": Pickled(live)})
    assert live == collections.deque([1, 2])


def test_nothing_but_a_pickled_of_the_program_unpickles(tmp_path):
    UNPICKLED.clear()
    with pytest.raises(SignatureMismatchError, match=r"only a stepkeeper\.Pickled"):
        round_trip(tmp_path, {"it": Pickled([Telltale()])}, {"it": None})
    assert CliRunner().invoke(main, ["inspect", str(tmp_path), "--verify"]).exit_code == 0
    assert UNPICKLED == []
    Checkpointer(tmp_path).restore({"it": Pickled([])})
    assert UNPICKLED == ["loaded"]


def test_the_refusal_of_an_object_points_to_it(tmp_path):
    with pytest.raises(UnstorableError, match=r"Wrap it in stepkeeper\.Pickled"):
        round_trip(tmp_path, {"world": World()}, {})


@pytest.mark.parametrize(("value", "why"), [((1, 2), "in place"), ([(each for each in "")], "generator")])
def test_what_it_cannot_bring_back_is_refused_at_the_save(tmp_path, value, why):
    with pytest.raises(UnstorableError, match=why):
        round_trip(tmp_path, {"it": Pickled(value)}, {})


def test_an_environment_that_would_start_afresh_is_refused(tmp_path):
    class Simulated(pytest.importorskip("gymnasium.utils").EzPickle):
        pass

    with pytest.raises(UnstorableError, match="only the arguments that made it"):
        round_trip(tmp_path, {"envs": Pickled([Simulated()])}, {})


def test_tensors_come_back_as_pickle_would_give_them(tmp_path):
    torch = pytest.importorskip("torch")
    labelled, twice = torch.ones(2), torch.arange(6).view(2, 3)
    labelled.label = "kept"
    tensors = [twice, twice, twice.T, twice[1], torch.tensor(0.5, dtype=torch.float64), labelled]
    tensors += [torch.ones(2, dtype=torch.bfloat16), torch.ones(0, 2), torch.ones(1, requires_grad=True)]
    round_trip(tmp_path, {"tensors": Pickled(tensors)}, {"tensors": Pickled(restored := [])})
    twice.untyped_storage().resize_(100)
    assert exact(restored) == exact(tensors)
    assert (restored[0] is restored[1], restored[2].stride(), restored[5].label) == (True, (1, 3), "kept")
