"""Long containers, which are stored by columns."""

import collections
import dataclasses
import enum
import threading

import numpy as np
import pytest
from checkpoint_support import exact, read_manifest, round_trip, save
from hypothesis import given, settings
from hypothesis import strategies as st
from test_state_values import Holder, arrays, hashables

from stepkeeper import Checkpointer, Run
from stepkeeper.checkpoint import SignatureMismatchError, UnstorableError, encode_apart, freeze, thaw

torch = pytest.importorskip("torch")

LONG = 1200
Transition = collections.namedtuple("Transition", "state action next_state reward")


@dataclasses.dataclass
class Sample:
    observation: object
    weight: object


def transitions(count, make=lambda number: np.full(4, number, np.float32)):
    """As a loop makes them: each next state is the following state, and an episode ends in None."""
    buffer, state = collections.deque(maxlen=10 * LONG), make(0)
    for step in range(count):
        following = None if step % 17 == 16 else make(step + 1)
        buffer.append(Transition(state, step % 3, following, 0 if step % 5 else 0.5))
        state = make(-step) if following is None else following
    return buffer


items = st.recursive(
    hashables | arrays | arrays.map(np.transpose) | arrays.map(lambda array: array[()]),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(st.integers()) | st.lists(st.floats()),
        st.tuples(inner, inner),
        st.dictionaries(st.sampled_from(["a", "é", 1]), inner, max_size=2),
        st.builds(Sample, inner, inner),
        st.builds(Transition, inner, inner, st.none(), st.floats()),
    ),
    max_leaves=6,
)


@settings(max_examples=25)
@given(
    st.lists(items, min_size=1, max_size=4), items, st.sampled_from([list, tuple, collections.deque, dict])
)
def test_any_long_container_comes_back_exactly(usual, rare, kind):
    def build():
        values = [*(usual[at % len(usual)] for at in range(LONG)), rare]
        return dict(enumerate(values)) if kind is dict else kind(values)

    assert exact(round_trip(build())) == exact(build())
    assert exact(round_trip(build(), into=round_trip(build()))) == exact(build())


@pytest.mark.parametrize("make", [lambda n: np.full(4, n, np.float32), lambda n: torch.full((1, 4), n)])
def test_a_replay_buffer_takes_a_few_arrays_and_keeps_its_ties(tmp_path, make):
    buffer = transitions(LONG, make)
    save(tmp_path, {"buffer": buffer, "state": buffer[-1].next_state})
    assert sum(len(file["arrays"]) for file in read_manifest(tmp_path / "step-1")["files"]) < 20
    state = {"buffer": (live := transitions(50, make)), "state": (current := make(0))}
    Checkpointer(tmp_path).restore(state)
    assert state["buffer"] is live
    assert exact(live) == exact(buffer)
    assert live[-1].next_state is state["state"] is current
    tied = [one.next_state is following.state for one, following in zip(live, list(live)[1:], strict=False)]
    assert tied == [step % 17 != 16 for step in range(LONG - 1)]


def test_each_array_gets_memory_of_its_own_in_its_own_order():
    frames = [np.arange(24.0).reshape(2, 3, 4).transpose(2, 0, 1) + at for at in range(LONG)]
    restored, tensors = round_trip([frames, list(map(torch.from_numpy, map(np.copy, frames)))])
    assert exact(restored) == exact(frames)
    assert (restored[5].strides, restored[5].base) == (frames[5].strides, None)
    assert (tensors[5].stride(), tensors[5].untyped_storage().nbytes()) == ((1, 12, 4), 24 * 8)


def test_a_tie_holds_between_a_container_that_is_guided_and_one_that_is_not():
    arrays = [np.full(2, at) for at in range(LONG)]
    saved = [collections.deque(arrays), [(each, 1) for each in arrays], list(arrays)]
    first, ring, last = round_trip(saved, into=[None, [(None, 0)] * LONG, None])
    assert first[7] is ring[7][0] is last[7]
    ring, last = round_trip(saved[1:], into=[[(None, 0)] * LONG, None])
    assert ring[7][0] is last[7]


class Direction(collections.namedtuple("Offset", "x y"), enum.Enum):
    UP = 0, 1


Key = enum.StrEnum("Key", "loss")


def test_an_enums_members_stay_what_they_are():
    restored = round_trip([(Direction.UP, {Key.loss if at else "loss": 1}) for at in range(LONG)])
    assert restored[7][0] is Direction.UP
    assert next(iter(restored[7][1])) is Key.loss


def test_a_copy_that_leaves_large_arrays_out_gets_the_live_ones():
    clips = collections.deque((np.ones(20 + at), 0.5) for at in range(LONG))
    frozen = freeze(encode_apart("clips", clips, {}), most_elements=16)
    assert exact(thaw(frozen, "clips", clips, {}, in_place=False)) == exact(clips)


def test_lists_of_numbers_keep_their_lengths_and_types():
    rows = [
        [[1, 2], [0.5, -0.0], [1, 2.0, True], [2**64], list(range(300)), []][at % 6] for at in range(LONG)
    ]
    assert exact(round_trip(rows)) == exact(round_trip(rows, into=round_trip(rows))) == exact(rows)


def test_rows_of_one_large_array_are_told_apart():
    block = np.arange(LONG * 3).reshape(LONG, 3)
    records = np.array([(at, at / 2) for at in range(LONG)], "i4,f8")
    assert exact(round_trip([list(block), list(records)])) == exact([list(block), list(records)])


def test_a_list_of_weights_is_restored_in_place_and_checked(tmp_path):
    weights = [np.full(2, at) for at in range(LONG)]
    save(tmp_path, {"recent": collections.deque(weights), "weights": weights})
    live = [np.zeros(2, int) for _ in weights]
    state = {"recent": None, "weights": list(live)}
    Checkpointer(tmp_path).restore(state)
    assert exact(live) == exact(weights)
    assert state["weights"][7] is state["recent"][7] is live[7]
    live[7] = np.zeros(3, int)
    with pytest.raises(SignatureMismatchError, match=r"\['weights'\]\[7\]: int64\[2\] in the checkpoint"):
        Checkpointer(tmp_path).restore({"weights": live})


def test_objects_in_a_long_deque_get_their_states():
    live = collections.deque((Holder(None), 0.0) for _ in range(LONG))
    first = live[5][0]
    assert round_trip(collections.deque((Holder(at), 1.0) for at in range(LONG)), live)[5] == (first, 1.0)
    assert first.state == 5


def test_a_table_of_values_by_state_comes_back_with_its_factory():
    def blank():
        return collections.defaultdict(lambda: np.zeros(4))

    table = blank()
    for at in range(LONG):
        table[at // 40, at % 40][at % 4] = at
    restored = round_trip(table, blank())
    assert exact(dict(restored)) == exact(dict(table))
    assert restored["unseen"].shape == (4,)


@pytest.mark.parametrize(
    ("odd", "where"), [(threading.Lock(), r"\[700\]\['x'\]"), (np.array([None]), r"\[700\]\['x'\]")]
)
def test_an_item_that_cannot_be_stored_is_named(tmp_path, odd, where):
    with pytest.raises(UnstorableError, match=where):
        save(tmp_path, {"b": [{"x": odd if at >= 700 else 1.5} for at in range(LONG)]})


@pytest.mark.parametrize("grows", [False, True])
def test_a_nan_is_a_divergence_in_weights_but_not_in_a_history(tmp_path, grows):
    values = [np.full(2, 1.0) for _ in range(LONG)]
    save(tmp_path, {"values": values})
    values[LONG if grows else LONG - 1 :] = [np.full(2, np.nan)]
    save(tmp_path, {"values": values}, step=2)
    assert (read_manifest(tmp_path / "step-2")["diverged"] is None) == grows


def test_a_buffer_that_grows_long_during_a_run_is_resumed_without_a_warning(tmp_path, caplog):
    def train(steps):
        buffer = [(np.zeros(2), 0.0) for _ in range(10)]
        with Run(tmp_path, {"buffer": buffer}, save_every_steps=1, progress=False) as run:
            for step in run.steps(steps):
                buffer += [(np.full(2, step + at / 2), 1.0) for at in range(600)]
        return buffer

    first = train(2)
    assert exact(train(3)[: len(first)]) == exact(first)
    assert [message for message in caplog.messages if "resumed" not in message] == []
