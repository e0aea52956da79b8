"""Checkpoints that hold NaN or infinity."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from checkpoint_support import as_released, listing, read_manifest
from hypothesis import given
from hypothesis import strategies as st

from stepkeeper import Checkpointer
from stepkeeper.checkpoint._snapshot._not_finite import FINITE, INFINITY, NAN, worst_values

LOSS = ("loss", "min")


def divergence(folder, before, after):
    """What a checkpoint of `after` records, following one of `before`."""
    with Checkpointer(folder) as checkpointer:
        checkpointer.save(1, before)
        checkpointer.save(2, after)
    diverged = read_manifest(folder / "step-2")["diverged"]
    return diverged and tuple(diverged[:2])


def save_weights(folder, weights_and_losses, **options):
    with Checkpointer(folder, **options) as checkpointer:
        for step, (weight, loss) in weights_and_losses.items():
            checkpointer.save(step, {"w": np.full(2, weight, float)}, {"loss": loss})
        return checkpointer.steps(), checkpointer.best_step()


def test_the_last_sound_one_stays_across_restarts_and_is_named_once(tmp_path, caplog):
    saves = {
        1: (1, 0.5),
        2: (2, 0.6),
        3: (3, 0.7),
        4: (np.nan, 0.1),
        5: (np.nan, np.nan),
        6: (np.nan, np.nan),
    }
    assert save_weights(tmp_path, saves, keep=1, keep_best=LOSS) == ([1, 3, 6], 1)
    assert caplog.messages == [
        "stepkeeper: training has diverged by step 4: 'w' holds NaN, which it did not at step 3. "
        "That checkpoint is kept: go back to it with resume=3"
    ]
    assert save_weights(tmp_path, {7: (np.inf, 0), 8: (np.nan, 0)}, keep=1) == ([1, 3, 8], 1)
    assert save_weights(tmp_path, {9: (9, 0.4)}, keep=1, keep_best=LOSS) == ([9], 9)


def test_a_run_that_improves_while_it_counts_as_diverged_loses_no_best(tmp_path):
    saves = {1: (1, 0.9), 2: (-np.inf, 0.8), 3: (-np.inf, 0.2), 4: (-np.inf, 0.5), 5: (-np.inf, 0.6)}
    assert save_weights(tmp_path, saves, keep=1, keep_best=LOSS) == ([1, 3, 5], 1)


def test_saving_the_last_sound_step_again_does_not_replace_it_with_nan(tmp_path):
    save_weights(tmp_path, {1: (1, 0)}, keep_best=LOSS)
    save_weights(tmp_path, {1: (np.nan, 0)}, keep_best=LOSS)
    assert listing(tmp_path) == ["diverged-step-1", "step-1"]
    for folder, is_finite in (tmp_path, True), (tmp_path / "diverged-step-1", False):
        Checkpointer(folder).restore(state := {"w": None})
        assert np.isfinite(state["w"]).all() == is_finite


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"mask": np.array([0, -np.inf])}, {"mask": np.array([-np.inf, -np.inf])}),
        ({"best": np.array([np.inf])}, {"best": np.array([np.inf])}),
        ({"best": np.float32(0.5)}, {"best": np.float32(np.inf)}),
        ({"best": 0.5}, {"best": float("nan")}),
        ({"history": [0.5] * 300}, {"history": [0.5] * 300 + [float("nan")]}),
        ({"stepkeeper": {"buffer": np.ones(2)}}, {"stepkeeper": {"buffer": np.full(2, np.nan)}}),
        ({"cache": {}}, {"cache": {"mask": np.array([0, -np.inf])}}),
        ({"ids": np.zeros(2, np.int32)}, {"ids": np.full(2, np.nan, np.float32).view(np.int32)}),
        ({"w": np.zeros(2, np.float16)}, {"w": np.array([65504, -65504], np.float16)}),
    ],
    ids=[
        "mask",
        "bound",
        "bound reset",
        "number",
        "long list",
        "a loader",
        "new mask",
        "integers",
        "largest",
    ],
)
def test_what_is_not_divergence(tmp_path, before, after):
    assert divergence(tmp_path, before, after) is None


def test_a_mask_does_not_hide_a_nan(tmp_path):
    before, after = np.array([0, -np.inf]), np.array([np.nan, -np.inf])
    assert divergence(tmp_path, {"model": {"bias": before}}, {"model": {"bias": after}}) == (
        "model/bias",
        "NaN",
    )


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "infinity"), (-np.inf, "infinity")])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "g", "c8", "c16", ">f4", "i2,f4"])
def test_every_numpy_float_is_scanned(tmp_path, dtype, value, word):
    def state(value):
        array = np.zeros(5, dtype)
        (array["f1"] if array.dtype.names else array)[3] = value
        neighbours = {"before": np.ones(3, dtype), "empty": np.ones(0, dtype), "flags": np.ones(3, bool)}
        return {"model": neighbours | {"w": array, "after": np.ones(2, dtype)}}

    assert divergence(tmp_path, state(1), state(value)) == ("model/w", word)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_torch_float_is_scanned(tmp_path):
    torch = pytest.importorskip("torch")
    dtypes = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
    floats = [
        each for each in dtypes if (each.is_floating_point or each.is_complex) and "_x2" not in str(each)
    ]
    assert len(floats) >= 12
    for dtype in floats:
        before, after = ({"w": torch.tensor([1, value]).to(dtype)} for value in (2.0, torch.nan))
        assert divergence(tmp_path / str(dtype), before, after) == ("w", "NaN"), dtype


def test_every_value_of_every_small_float_is_judged_as_ml_dtypes_does():
    ml_dtypes = pytest.importorskip("ml_dtypes")
    for name in ["bfloat16", *(name for name in ml_dtypes.__all__ if name.startswith("float8"))]:
        size = np.dtype(getattr(ml_dtypes, name)).itemsize
        bits = np.arange(256**size, dtype=f"u{size}")
        with np.errstate(invalid="ignore"):
            values = bits.view(getattr(ml_dtypes, name)).astype(np.float32)
        expected = np.isnan(values) * NAN + np.isinf(values) * INFINITY
        assert (worst_values(bits.view(np.uint8), np.arange(len(bits)) * size, name) == expected).all(), name


@given(
    st.lists(
        st.lists(st.sampled_from([0.0, -0.0, 65504, -1.5, np.inf, -np.inf, np.nan, -np.nan]), min_size=1),
        min_size=1,
    ),
    st.sampled_from(["f2", "f4", "f8"]),
)
def test_each_array_of_a_run_gets_its_own_verdict(lists, dtype):
    arrays = [np.array(values, dtype) for values in lists]
    starts = np.cumsum([0, *(array.nbytes for array in arrays[:-1])])
    found = worst_values(np.concatenate(arrays).view(np.uint8), starts, arrays[0].dtype.name)
    assert found.tolist() == [
        NAN if np.isnan(a).any() else INFINITY if np.isinf(a).any() else FINITE for a in arrays
    ]


def test_a_checkpoint_of_release_0_1_serves_as_the_last_sound_one(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "data" / "archive-v1", tmp_path / "checkpoints")
    assert save_weights(folder, {6: (np.nan, -1)}, keep_best=LOSS)[1] == 2
    assert read_manifest(folder / "step-6")["diverged"] == ["w", "NaN", 6, 5]


def test_moving_the_sound_checkpoint_to_safety_makes_no_other_sound(tmp_path):
    save_weights(tmp_path / "run", {1: (1, 0.5), 2: (np.nan, 0.4)}, keep_best=LOSS)
    (tmp_path / "run/step-1").rename(tmp_path / "safe")
    assert save_weights(tmp_path / "run", {3: (np.nan, 0.3)}, keep_best=LOSS)[1] is None
    assert save_weights(tmp_path / "run", {4: (1, 0.9)}, keep_best=LOSS)[1] == 4


def test_a_run_that_had_diverged_under_release_0_1_is_known_for_it(tmp_path):
    save_weights(tmp_path, {1: (1, 0.5), 2: (np.nan, 0.6), 3: (np.nan, 0.7)}, keep_best=LOSS)
    as_released(tmp_path)
    assert save_weights(tmp_path, {4: (np.nan, 0.1)}, keep_best=LOSS)[1] == 1
    assert read_manifest(tmp_path / "step-4")["diverged"] == ["w", "NaN", 4, 1]
