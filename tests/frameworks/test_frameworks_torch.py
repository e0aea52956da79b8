import collections
import copy

import numpy as np
import pytest
from checkpoint_support import exact, round_trip, save

from stepkeeper.checkpoint import Checkpointer, SignatureMismatchError, UnstorableError
from stepkeeper.checkpoint._format._reader import Reader
from stepkeeper.checkpoint._snapshot._result_copy import ResultCopier
from stepkeeper.checkpoint._storage import LocalFiles

torch = pytest.importorskip("torch")
nn = torch.nn

DTYPES = [
    *("bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"),
]
VIEWS = {
    "whole": lambda t: t,
    "transposed": lambda t: t.permute(2, 0, 1),
    "strided": lambda t: t[:, ::2, 1:],
    "expanded": lambda t: t[:1].expand(5, -1, -1),
    "empty": lambda t: t[:, :0],
    "0-d": lambda t: t[1, 1, 1],
}


def random_bits(dtype, seed=0):
    """Any bits at all, so NaNs with payloads and infinities too."""
    top = 2 if dtype is torch.bool else 256
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(top, (2, 4, 3 * dtype.itemsize), dtype=torch.uint8, generator=generator).view(dtype)


@pytest.mark.parametrize("name", DTYPES)
def test_tensors_of_every_dtype_and_layout_come_back_bit_for_bit(name, tmp_path):
    saved, fresh = (
        {label: view(random_bits(getattr(torch, name), seed)) for label, view in VIEWS.items()}
        for seed in (0, 1)
    )
    assert exact(round_trip(saved)) == exact(saved)
    assert exact(round_trip(saved, fresh)) == exact(saved)
    save(tmp_path, saved)
    Reader(LocalFiles(tmp_path / "step-1")).verify()


def test_lazily_conjugated_and_negated_tensors_keep_their_values():
    for dtype in (torch.complex64, torch.complex128):
        plain = torch.tensor([1 + 2j, 3 - 4j], dtype=dtype)
        saved = [plain, plain.conj(), plain.imag, plain.conj().imag]
        assert [each.tolist() for each in round_trip(saved)] == [each.tolist() for each in saved]


def test_memory_order_parameters_and_small_torch_values_come_back():
    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    saved = [image, nn.Parameter(torch.ones(2)), torch.ones(2, requires_grad=True)]
    saved += [torch.bfloat16, torch.device("cpu"), torch.Size([2, 3])]
    restored = round_trip(saved)
    assert exact(restored) == exact(saved)
    assert restored[0].stride() == image.stride()


def test_a_parameter_is_restored_in_place():
    live = nn.Parameter(torch.zeros(3))
    assert round_trip(nn.Parameter(torch.ones(3)), live) is live
    assert live.tolist() == [1, 1, 1]


def training(seed, optimizer_class=torch.optim.AdamW, **options):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    optimizer = optimizer_class(model.parameters(), lr=0.01, **options)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5, 5]),
        "scaler": torch.amp.GradScaler("cpu", growth_interval=2),
        "generator": torch.Generator().manual_seed(seed),
    }


def train(state, steps):
    model, optimizer, scheduler, scaler, generator = state.values()
    for _ in range(steps):
        optimizer.zero_grad()
        scaler.scale(model(torch.randn(6, 4, generator=generator)).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()


def states_of(state):
    return exact([each.state_dict() for each in state.values() if hasattr(each, "state_dict")])


@pytest.mark.parametrize(
    ("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9}), ("Adagrad", {}), ("NAdam", {})]
)
def test_training_goes_on_bit_for_bit_in_fresh_objects(name, options, tmp_path):
    first, second = (training(seed, getattr(torch.optim, name), **options) for seed in (0, 1))
    train(first, 3)
    save(tmp_path, first)
    Checkpointer(tmp_path).restore(second)
    assert states_of(second) == states_of(first)
    assert second["scheduler"].milestones == collections.Counter({2: 1, 5: 2})
    train(first, 4)
    train(second, 4)
    assert states_of(second) == states_of(first)


def test_an_optimizer_goes_back_to_having_no_moments(tmp_path):
    state = training(0)
    before = states_of(state)
    save(tmp_path, state)
    train(state, 2)
    Checkpointer(tmp_path).restore(state)
    assert states_of(state)[2][:3] == before[2][:3]


def test_float32_moments_of_a_bfloat16_parameter_are_not_rounded():
    saved, live = (torch.optim.SGD([nn.Parameter(torch.ones(3).bfloat16())]) for _ in range(2))
    saved.state[saved.param_groups[0]["params"][0]]["master"] = torch.full((3,), 1.0001)
    assert exact(round_trip(saved, live).state_dict()) == exact(saved.state_dict())


def language_model(tied):
    model = nn.Sequential(nn.Embedding(100, 50), nn.Linear(50, 100, bias=False))
    if tied:
        model[1].weight = model[0].weight
    return model


def test_tied_weights_are_stored_once_and_stay_tied(tmp_path):
    saved, live = language_model(tied=True), language_model(tied=True)
    save(tmp_path, {"model": saved})
    assert (tmp_path / "step-1/model.safetensors").stat().st_size < 1.1 * saved[0].weight.nbytes
    Checkpointer(tmp_path).restore({"model": live})
    assert live[1].weight is live[0].weight
    assert torch.equal(live[1].weight, saved[0].weight)
    loose = round_trip(saved.state_dict())
    assert loose["0.weight"] is loose["1.weight"]


def test_two_different_weights_are_not_restored_into_a_tied_pair():
    with pytest.raises(SignatureMismatchError, match="tied to"):
        round_trip(language_model(tied=False), language_model(tied=True))


def test_temporary_tensors_at_one_address_are_not_taken_for_tied():
    class Computed:
        def __init__(self, value):
            self.value = value

        def state_dict(self):
            return {"t": torch.full((40, 30), self.value, dtype=torch.complex128).t()}

        def load_state_dict(self, state):
            self.value = state["t"][0, 0].real.item()

    restored = round_trip([Computed(n) for n in range(20)], [Computed(-1) for _ in range(20)])
    assert [each.value for each in restored] == list(range(20))


def test_plain_safetensors_opens_a_models_weights(tmp_path):
    from safetensors.torch import load_file

    saved, live = training(0)["model"].bfloat16(), training(1)["model"].bfloat16()
    save(tmp_path, {"model": saved})
    live.load_state_dict(load_file(tmp_path / "step-1/model.safetensors"))
    assert exact(live.state_dict()) == exact(saved.state_dict())


def test_a_wrapped_model_has_the_same_checkpoint_as_the_bare_one():
    saved, live = nn.Linear(2, 2), nn.Linear(2, 2)
    assert torch.equal(round_trip(nn.DataParallel(saved), live).weight, saved.weight)


MISFITS = {
    r"float32\[8, 4\] in the checkpoint, float32\[8, 5\] in the state": lambda state: state[
        "model"
    ].__setitem__(0, nn.Linear(5, 8)),
    "float64": lambda state: state["model"].double(),
    r"\['3.weight'\].*the checkpoint has nothing": lambda state: state["model"].append(nn.Linear(1, 1)),
    "only the checkpoint has '2.weight'": lambda state: state["model"].pop(2),
    "groups hold": lambda state: state["optimizer"].param_groups[0]["params"].pop(),
    "holds other parameters": lambda state: (
        state["optimizer"].param_groups[0]["params"].__setitem__(0, nn.Parameter(torch.ones(1)))
    ),
}


@pytest.mark.parametrize("message", MISFITS)
def test_a_mismatch_is_named_and_changes_nothing(message, tmp_path):
    saved, live = training(0), training(1)
    train(saved, 3)
    save(tmp_path, saved)
    MISFITS[message](live)
    before = states_of(live)
    with pytest.raises(SignatureMismatchError, match=message):
        Checkpointer(tmp_path).restore(live)
    assert states_of(live) == before


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.ones(2, device="meta"), "meta"),
        (lambda: nn.LazyLinear(2), "lazy"),
    ],
)
def test_a_tensor_without_plain_data_is_refused_with_its_path(make, cause, tmp_path):
    with pytest.raises(UnstorableError, match=rf"state\['model'\].*{cause}"):
        save(tmp_path, {"model": make()})


def test_a_first_save_in_inference_mode_does_not_spoil_the_buffer(tmp_path):
    state = {"w": torch.zeros(3)}
    with Checkpointer(tmp_path) as checkpointer:
        with torch.inference_mode():
            checkpointer.save(1, state)
        checkpointer.save(2, {"w": torch.ones(3)})
        checkpointer.restore(state)
    assert state["w"].tolist() == [1, 1, 1]


def test_a_numpy_array_is_not_silently_swapped_for_a_tensor():
    with pytest.raises(SignatureMismatchError, match="a torch array in the checkpoint, a numpy one"):
        round_trip(torch.ones(2), np.ones(2, np.float32))


def test_a_jobs_result_is_cut_loose_from_the_graph_and_the_weights():
    model = nn.Linear(2, 2)
    loss = model(torch.ones(2)).sum()
    result = {"state": model.state_dict(), "model": model, "loss": loss, "wide": loss.expand(3)}
    result["complex"] = loss.to(torch.complex128)
    expected = copy.deepcopy(model.state_dict())
    copied, _ = ResultCopier("evaluate", None)(result)
    nn.init.zeros_(model.weight)
    assert exact(copied["state"]) == exact(copied["model"].state_dict()) == exact(expected)
    for name in ("loss", "wide", "complex"):
        assert exact(copied[name]) == exact(result[name].detach())
