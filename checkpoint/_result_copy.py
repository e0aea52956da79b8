"""The snapshot of what a job returns, for its `then` to work on while training goes on."""

import copy
from collections.abc import Mapping
from typing import Any

from stepkeeper.checkpoint._adapter import array_adapter
from stepkeeper.checkpoint._arena import Arena
from stepkeeper.checkpoint._encode import Entry, Leaf, fields_of
from stepkeeper.checkpoint._for_numpy import typed
from stepkeeper.stats import ScopedAllocatorOptions


class ResultCopier:
    """Copies numpy arrays and torch tensors into the job's arena, and all else with `copy.deepcopy`."""

    def __init__(self, job: str, options: ScopedAllocatorOptions | None) -> None:
        self._arena = Arena(job, options)
        self.allocator_name = self._arena.allocator_name

    def __call__(self, value: Any) -> tuple[Any, int]:
        """The copy, and the bytes of its arrays."""
        entry = Entry(None, [], [])
        arrays = []
        for array in _arrays_in(value):
            adapter = array_adapter(type(array))
            assert adapter
            try:
                described = adapter.describe(array)
            except TypeError:
                continue
            if adapter.is_writable(described.source) and not {"scalar", "dtype", "sharded"} & set(
                described.details or ()
            ):
                arrays.append(array)
                entry.leaves.append(Leaf("", described.dtype, described.shape, None, adapter))
                entry.sources.append(described.source)
        region = self._arena.copy({"": entry})[""]
        copies: dict[int, Any] = {}
        for adapter, indices in region.layout.by_adapter.items():
            for at, target in zip(indices, region.targets[adapter], strict=True):
                array = arrays[at]
                copies[id(array)] = (
                    typed(target, array.dtype) if adapter.library == "numpy" else target.detach()
                )
        return copy.deepcopy(value, copies), region.layout.nbytes


def _arrays_in(value: Any) -> list[Any]:
    arrays, seen, pending = [], set(), [value]
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if array_adapter(type(item)):
            arrays.append(item)
        elif isinstance(item, list | tuple):
            pending += item
        elif mapping := item if isinstance(item, Mapping) else fields_of(item):
            pending += mapping.values()
    return arrays
