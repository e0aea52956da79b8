"""The snapshot of what a job returns, for its `then` to work on while training goes on."""

import copy
from collections import deque
from collections.abc import Iterable
from typing import Any

from stepkeeper._frameworks import Adapter, Described, Leaf, array_adapter
from stepkeeper.checkpoint._state import Entry, contents_of, walk
from stepkeeper.stats import ScopedAllocatorOptions

from ._arena import Arena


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
        for _, array in walk(value, _children):
            if not (adapter := array_adapter(type(array))):
                continue
            if described := _packable(adapter, array):
                packed.append(array)
                entry.leaves.append(Leaf("", described.dtype, described.shape, None, adapter))
                entry.sources.append(described.source)
            elif (detached := adapter.detached_copy(array)) is not None:
                copies[id(array)] = detached
        if not packed:
            return copy.deepcopy(value, copies), 0
        region = self._arena.start_copy({"": entry})[""]
        for adapter, indices in region.layout.by_adapter.items():
            for at, target in zip(indices, region.targets[adapter], strict=True):
                copies[id(packed[at])] = adapter.view(target, packed[at])
        return copy.deepcopy(value, copies), region.layout.nbytes


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    if array_adapter(type(value)):
        return ()
    return enumerate(value) if isinstance(value, deque) else contents_of(value)


def _packable(adapter: Adapter, array: Any) -> Described | None:
    """The array's description, if a view of the arena can stand in for it."""
    if adapter.is_immutable:
        return None
    try:
        described = adapter.describe(array)
    except TypeError:
        return None
    return None if {"scalar", "dtype", "sharded"} & set(described.details or ()) else described
