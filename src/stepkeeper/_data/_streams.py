"""Random streams: the libraries' global generators, and those found in a state or a loader."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from stepkeeper._frameworks import adapters, array_adapter, stateful
from stepkeeper.checkpoint import contents_of, spell, walk

States = dict[str, Any]


def is_generator(value: object) -> bool:
    return _is_generator_class(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _is_generator_class(kind: type) -> bool:
    return not array_adapter(kind) and any(adapter.is_generator(kind) for adapter in adapters())


def states_of(generators: Mapping[str, Any]) -> States:
    return {name: found.get() for name, each in generators.items() if (found := stateful(each))}


def set_states(generators: Mapping[str, Any], states: States) -> None:
    for name, each in generators.items():
        if name in states and (found := stateful(each)):
            found.set(states[name])


def reseed(generator: Any, seed: int) -> None:
    for adapter in adapters():
        if adapter.is_generator(type(generator)) or generator in adapter.global_generators().values():
            adapter.seed(generator, seed)


@contextlib.contextmanager
def rewound(generators: Mapping[str, Any]) -> Iterator[None]:
    """Undo whatever the block draws from `generators`."""
    states = states_of(generators)
    try:
        yield
    finally:
        set_states(generators, states)


def same(one: Any, other: Any) -> bool:
    """Whether two states of generators are equal."""
    if isinstance(one, dict) and isinstance(other, dict):
        return all(same(value, other[key]) for key, value in one.items() if key in other)
    if isinstance(one, tuple) and isinstance(other, tuple):
        return all(map(same, one, other, strict=False))
    return bool(np.array_equal(one, other))


class Streams:
    """Every generator that training may draw from: the global ones, and those in its state."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._own = {spell(path): value for path, value in walk(state, contents_of) if is_generator(value)}

    def generators(self) -> dict[str, Any]:
        # The adapters are asked each time, since a library may be imported, or a GPU used, at any point.
        shared = {name: each for adapter in adapters() for name, each in adapter.global_generators().items()}
        return shared | self._own

    def capture(self) -> States:
        return states_of(self.generators())

    def restore(self, states: States) -> None:
        set_states(self.generators(), states)

    @contextlib.contextmanager
    def independent(self) -> Iterator[None]:
        """Give the block global streams of its own, and undo whatever it draws."""
        with rewound(self.generators()):
            for adapter in adapters():
                for generator in adapter.global_generators().values():
                    adapter.seed(generator, int.from_bytes(os.urandom(4)))
            yield
