import collections
import dataclasses

import numpy as np
import pytest
from checkpoint_support import round_trip

from stepkeeper.checkpoint import Checkpointer, SignatureMismatchError, UnstorableError
from stepkeeper.checkpoint._snapshot._result_copy import ResultCopier

jax = pytest.importorskip("jax")
optax = pytest.importorskip("optax")
jnp = jax.numpy


@dataclasses.dataclass(frozen=True)
class TrainState:
    params: dict
    moments: object
    apply: object


jax.tree_util.register_dataclass(TrainState, ["params", "moments"], ["apply"])


def bits(tree):
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(type(x), x.dtype, x.shape, x.weak_type, np.asarray(x).tobytes()) for x in leaves]


def train_state(steps):
    optimizer = optax.adamw(0.1)
    params = {"dense/w": jnp.ones((2, 3), jnp.bfloat16), "b": jnp.zeros(())}
    moments = optimizer.init(params)
    for _ in range(steps):
        updates, moments = optimizer.update(params, moments, params)
        params = optax.apply_updates(params, updates)
    return TrainState(params, moments, jnp.dot)


def test_a_pytree_with_an_optimizers_state_comes_back_exactly():
    saved = train_state(2)
    assert bits(round_trip(saved, train_state(0))) == bits(saved)
    assert bits(round_trip(saved.moments)) == bits(saved.moments)


@jax.tree_util.register_pytree_node_class
class Copying:
    """Copies its dict on the way in and out, as a frozen dict does."""

    def __init__(self, items):
        self.items = dict(items)

    def tree_flatten(self):
        return [dict(self.items)], None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def test_a_pytree_that_copies_its_children_gets_the_saved_ones():
    saved = Copying({"w": jnp.ones(2)})
    assert bits(round_trip(saved, Copying({"w": jnp.zeros(2)}))) == bits(saved)


def test_weak_types_and_empty_arrays_come_back():
    saved = [jnp.asarray(1.5), jnp.asarray(2), jnp.full((2,), -0.0), jnp.ones((0, 2)), jnp.array([True])]
    assert bits(round_trip(saved)) == bits(saved)


def test_random_keys_give_the_same_numbers():
    saved = [jax.random.key(1), jax.random.key(1, impl="rbg"), jax.random.PRNGKey(1)]
    for live in (None, [jax.random.key(0), jax.random.key(0, impl="rbg"), jax.random.PRNGKey(0)]):
        for before, after in zip(saved, round_trip(saved, live), strict=True):
            assert after.dtype == before.dtype
            assert jax.random.bits(after) == jax.random.bits(before)


def test_numpy_starting_values_give_way_to_the_saved_jax_arrays():
    assert bits(round_trip(jnp.ones(2), np.zeros(2, np.float32))) == bits(jnp.ones(2))


def test_a_pytree_of_the_users_needs_one_in_the_state():
    with pytest.raises(SignatureMismatchError, match="pytree TrainState"):
        round_trip(train_state(0))


def test_a_donated_array_is_refused():
    array = jnp.ones(2)
    array.delete()
    with pytest.raises(UnstorableError, match="donated"):
        round_trip(array)


def test_a_jobs_result_outlives_donation():
    array = jnp.ones(2)
    copied, _ = ResultCopier("evaluate", None)({"w": array})
    array.delete()
    assert bits(copied) == bits({"w": jnp.ones(2)})


def test_a_replay_buffer_of_arrays_is_stacked_and_comes_back_exactly(tmp_path):
    states = list(jnp.arange(2402, dtype=jnp.bfloat16).reshape(-1, 2))
    rewards = list(jnp.full(1200, 0.5))
    saved = collections.deque(zip(states, rewards, states[1:], strict=False))
    assert rewards[0].weak_type
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"buffer": saved, "last": states[-1]})
        checkpointer.restore(state := {"buffer": collections.deque(), "last": states[0]})
        assert len(checkpointer.signature()) < 20
    assert bits([*state["buffer"], state["last"]]) == bits([*saved, states[-1]])


def test_a_long_list_of_keys_comes_back_and_a_donated_array_in_one_is_refused():
    keys = list(jax.random.split(jax.random.key(0), 1001))
    assert bits(list(map(jax.random.key_data, round_trip(keys)))) == bits(
        list(map(jax.random.key_data, keys))
    )
    arrays = list(jnp.zeros((1001, 2)))
    arrays[7].delete()
    with pytest.raises(UnstorableError, match=r"\[7\] cannot be stored: it was donated"):
        round_trip(arrays)


def test_committed_arrays_in_a_long_container_stay_committed():
    def committed():
        return collections.deque(jax.device_put(list(np.zeros((1001, 2), "f4")), jax.devices()[0]))

    assert all(each.committed for each in round_trip(committed(), committed()))
