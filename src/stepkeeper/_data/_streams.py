"""Random streams: the libraries' global generators, and those found in a state or a loader."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from stepkeeper._frameworks._adapter import adapters, array_adapter, stateful
from stepkeeper.checkpoint._state._classes import fields_of

States = dict[str, Any]


def is_generator(value: object) -> bool:
    return any(adapter.is_generator(type(value)) for adapter in adapters())


def states_of(generators: Mapping[str, Any]) -> States:
    return {name: found.get() for name, each in generators.items() if (found := stateful(each))}


def set_states(generators: Mapping[str, Any], states: States) -> None:
    for name, each in generators.items():
        if name in states and (found := stateful(each)):
            found.set(states[name])


def same(one: Any, other: Any) -> bool:
    """Whether two states of generators are equal."""
    if isinstance(one, dict) and isinstance(other, dict):
        return all(same(value, other[key]) for key, value in one.items() if key in other)
    if isinstance(one, tuple) and isinstance(other, tuple):
        return all(map(same, one, other))
    return bool(np.array_equal(one, other))


class Streams:
    """Every generator that training may draw from: the global ones, and those in its state."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._own = dict(_generators_in(state, "state", set()))

    def generators(self) -> dict[str, Any]:
        # Asked anew each time, since a library may be imported, or a GPU first used, at any point.
        shared = {name: each for adapter in adapters() for name, each in adapter.global_generators().items()}
        return shared | self._own

    def capture(self) -> States:
        return states_of(self.generators())

    def restore(self, states: States) -> None:
        set_states(self.generators(), states)

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Undo whatever the block draws."""
        states = self.capture()
        try:
            yield
        finally:
            self.restore(states)

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """Give the block global streams of its own, and undo whatever it draws."""
        with self.rewound():
            for adapter in adapters():
                for generator in adapter.global_generators().values():
                    adapter.seed(generator, int.from_bytes(os.urandom(4)))
            yield


def _generators_in(value: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if value is None or type(value) in (int, float, str, bool) or array_adapter(type(value)):
        return
    if id(value) in seen:
        return
    seen.add(id(value))
    if is_generator(value):
        yield name, value
        return
    children = dict(enumerate(value)) if isinstance(value, list | tuple) else value
    for key, child in (children if isinstance(children, Mapping) else fields_of(value) or {}).items():
        yield from _generators_in(child, f"{name}[{key!r}]", seen)
