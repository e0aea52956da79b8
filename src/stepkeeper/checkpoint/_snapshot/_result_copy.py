"""The snapshot of what a job returns, for its `then` to work on while training goes on."""

import copy
from collections import deque
from collections.abc import Mapping
from typing import Any

from stepkeeper._frameworks._adapter import Adapter, Described, array_adapter
from stepkeeper._frameworks._numpy import typed
from stepkeeper.checkpoint._snapshot._arena import Arena
from stepkeeper.checkpoint._state._classes import fields_of
from stepkeeper.checkpoint._state._encode import Entry, Leaf
from stepkeeper.stats import ScopedAllocatorOptions


class ResultCopier:
    """Copies numpy arrays and torch tensors into the job's arena, and all else with `copy.deepcopy`."""

    def __init__(self, job: str, options: ScopedAllocatorOptions | None) -> None:
        self._arena = Arena(job, options)
        self.allocator_name = self._arena.allocator_name
        self.wait = self._arena.wait

    def __call__(self, value: Any) -> tuple[Any, int]:
        """The copy, and the bytes of its arrays. What comes from a GPU is there only after `wait`."""
        entry = Entry(None, [], [])
        packed = []
        copies: dict[int, Any] = {}
        arrays = _arrays_in(value)
        for array, adapter in arrays:
            if described := _packable(adapter, array):
                packed.append(array)
                entry.leaves.append(Leaf("", described.dtype, described.shape, None, adapter))
                entry.sources.append(described.source)
            elif getattr(array, "grad_fn", None):  # deepcopy refuses a tensor that is part of a graph
                copies[id(array)] = array.detach().clone()
        if not packed:
            return copy.deepcopy(value, copies), 0
        region = self._arena.start_copy({"": entry})[""]
        for adapter, indices in region.layout.by_adapter.items():
            for at, target in zip(indices, region.targets[adapter], strict=True):
                array = packed[at]
                copies[id(array)] = (
                    typed(target, array.dtype) if adapter.library == "numpy" else target.detach()
                )
        return copy.deepcopy(value, copies), region.layout.nbytes


def _packable(adapter: Adapter, array: Any) -> Described | None:
    """The array's description, if a view of the arena can stand in for it."""
    if adapter.library == "jax":
        return None
    try:
        described = adapter.describe(array)
    except TypeError:
        return None
    return None if {"scalar", "dtype", "sharded"} & set(described.details or ()) else described


def _arrays_in(value: Any) -> list[tuple[Any, Adapter]]:
    arrays, pending = [], [value]
    seen: dict[int, Any] = {}  # holds each item, so that no other can come to have its id
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        if adapter := array_adapter(type(item)):
            arrays.append((item, adapter))
        elif isinstance(item, list | tuple | deque):
            pending += item
        elif mapping := item if isinstance(item, Mapping) else fields_of(item):
            pending += mapping.values()
    return arrays
