"""Things that are shared: a checkpointer between threads, an array between names, a folder with others."""

import itertools
import threading

import numpy as np
import pytest

from stepkeeper import Checkpointer, CheckpointError, SignatureMismatchError
from stepkeeper._frameworks import adapter


class Holder:
    def __init__(self, array, on_save=lambda: None):
        self.array, self.on_save = array, on_save

    def state_dict(self):
        self.on_save()
        return {"array": self.array}

    def load_state_dict(self, state):
        self.array = state["array"]


def test_saves_from_two_threads_take_turns(tmp_path):
    def let_the_other_in():
        other.start()
        other.join(0.2)
        overlapped.append(not other.is_alive())

    overlapped = []
    with Checkpointer(tmp_path) as checkpointer:
        other = threading.Thread(target=checkpointer.save, args=(2, {"w": Holder(np.full(9, 2))}))
        checkpointer.save(1, {"w": Holder(np.full(9, 1), let_the_other_in)})
        other.join()
        for step in (1, 2):
            state = {"w": Holder(np.full(9, 0))}
            checkpointer.restore(state, step)
            assert set(state["w"].array) == {step}
    assert overlapped == [False]


def test_a_save_from_inside_a_save_is_refused(tmp_path):
    with Checkpointer(tmp_path) as checkpointer, pytest.raises(CheckpointError, match="mid-call"):
        checkpointer.save(1, {"w": Holder(0, lambda: checkpointer.save(2, {}))})


@pytest.mark.parametrize("names", list(itertools.permutations(["array", "holder", "placeholder"])))
def test_ties_come_back_in_any_order_of_names(tmp_path, names):
    def state(array, placeholder):
        values = {"array": array, "holder": Holder(array), "placeholder": placeholder}
        return {name: values[name] for name in names}

    saved, live = np.ones(3), np.zeros(3)
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state(saved, saved))
        checkpointer.restore(restored := state(live, None))
    assert restored["array"] is restored["holder"].array is restored["placeholder"] is live
    assert live.tolist() == [1, 1, 1]


def test_an_object_that_starts_with_an_empty_array_gets_its_grown_one(tmp_path):
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"replay": Holder(np.ones((5, 4)))})
        checkpointer.restore({"replay": (replay := Holder(np.empty((0, 4))))})
    assert replay.array.shape == (5, 4)


@pytest.mark.filterwarnings("ignore")
def test_a_module_that_resizes_its_buffers_as_it_loads_is_restored(tmp_path):
    torch = pytest.importorskip("torch")

    def model():
        layers = torch.nn.Sequential(torch.nn.Linear(4, 3))
        layers.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
        return torch.ao.quantization.prepare_qat(layers)

    trained, fresh = model(), model()
    trained(torch.rand(2, 4))
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"model": trained})
        checkpointer.restore({"model": fresh})
    torch.testing.assert_close(fresh.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_another_kind_of_optimizer_is_a_mismatch(tmp_path):
    torch = pytest.importorskip("torch")
    parameters = list(torch.nn.Linear(2, 2).parameters())
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"optimizer": torch.optim.SGD(parameters, 0.1)})
        with pytest.raises(SignatureMismatchError, match="another kind of optimizer"):
            checkpointer.restore({"optimizer": torch.optim.Adam(parameters)})


def test_a_restored_generator_spawns_new_children(tmp_path):
    saved, restored = np.random.default_rng(1), np.random.default_rng(2)
    saved.spawn(2)
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"rng": saved})
        checkpointer.restore({"rng": restored})
    assert restored.spawn(1)[0].random() == saved.spawn(1)[0].random()


def test_saving_the_best_step_again_keeps_it_the_best(tmp_path):
    with Checkpointer(tmp_path, keep=1, keep_best=("loss", "min")) as checkpointer:
        for step, metrics in [(1, {"loss": 0.5}), (2, {"loss": 0.1}), (2, None), (3, {"loss": 0.9})]:
            checkpointer.save(step, {}, metrics)
        assert (checkpointer.steps(), checkpointer.best_step()) == ([2, 3], 2)


def test_rewinding_past_every_checkpoint_does_not_restart_from_zero_in_silence(tmp_path):
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(9, {})
        checkpointer.rewind(5)
        with pytest.raises(CheckpointError, match="rewound-step-9"):
            checkpointer.restore({})


def test_the_folder_of_another_program_is_left_alone(tmp_path):
    (tmp_path / "step-5").mkdir()
    (tmp_path / "step-5" / "manifest.json").write_text('{"mine": 1}')
    with Checkpointer(tmp_path, keep=1) as checkpointer:
        checkpointer.save(5, {})
        with pytest.raises(CheckpointError, match="another program"):
            checkpointer.wait()
        checkpointer.save(6, {})
        assert checkpointer.steps() == [6]
    assert (tmp_path / "step-5" / "manifest.json").read_text() == '{"mine": 1}'


def test_a_size_is_not_built_from_a_range_which_could_be_vast():
    pytest.importorskip("torch")
    with pytest.raises(LookupError, match="malformed"):
        adapter("torch").join("Size", {"sizes": range(3)}, None)
