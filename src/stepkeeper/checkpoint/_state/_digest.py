"""Hashes of live values, to tell whether one has changed, or whether two runs agree."""

import collections
import contextlib
import itertools
import math
import types
from collections.abc import Container, Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import xxhash

from stepkeeper._base import is_user_module
from stepkeeper._frameworks import (
    DTYPES,
    Adapter,
    Described,
    adapters,
    aligned_array,
    array_adapter,
    stateful,
)

from ._pickled import Pickled
from ._walk import PLAIN_TYPES, is_record

# Of a larger array, a glance reads about `_SAMPLE` elements.
_SMALL, _SAMPLE = 1 << 14, 1 << 11
# Of a longer container, a glance reads the length and this many items at each end.
_LONG, _ENDS = 512, 8
_MAX_DEPTH = 40
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.FrameType)


def digest_of_all(value: Any) -> str:
    """Covers every bit, and is the same in another process."""
    return _Digest(is_thorough=True).of(value, 0, True).hex()


def glance_at(
    value: Any, skipped: Container[Hashable] = (), may_wait: bool = True, most: float = 2000
) -> bytes:
    """Quick for any value, so it can miss a small change to a large one. It holds only in this process.

    Args:
        skipped: the ids of objects, and the identities of arrays, whose changes do not count.
        may_wait: whether arrays on a device are read. If not, only what torch counts of their changes shows.
        most: how many objects it looks at.
    """
    return _Digest(False, skipped, may_wait, most).of(value, 0, True)


class _Digest:
    def __init__(
        self,
        is_thorough: bool,
        skipped: Container[Hashable] = (),
        may_wait: bool = True,
        most: float = math.inf,
    ) -> None:
        self._is_thorough, self._skipped, self._may_wait, self._left = is_thorough, skipped, may_wait, most
        self._adapters = adapters()
        self._known: dict[
            int, tuple[bytes, Any]
        ] = {}  # keeps each object, so that none can come to have its id

    def of(self, value: Any, depth: int, counts_plain: bool) -> bytes:
        """A library's object is taken to have changed only if its arrays or its generators have."""
        if type(value) in PLAIN_TYPES or type(value) is bytes or isinstance(value, np.generic):
            return ascii(value).encode() if counts_plain else b""
        if id(value) in self._known:
            return self._known[id(value)][0]
        self._left -= 1
        if id(value) in self._skipped or depth > _MAX_DEPTH or self._left < 0 or isinstance(value, _OPAQUE):
            return b""
        self._known[id(value)] = b"", value
        digest = b""
        with contextlib.suppress(Exception):  # whatever a user's object may raise when it is looked at
            if adapter := array_adapter(type(value)):
                digest = self._of_array(adapter, value)
            else:
                children, counts_plain = self._children(value, counts_plain)
                digest = b",".join(
                    filter(None, (self.of(each, depth + 1, counts_plain) for each in children))
                )
        self._known[id(value)] = (digest and xxhash.xxh3_64_digest(digest)), value
        return self._known[id(value)][0]

    def _children(self, value: Any, counts_plain: bool) -> tuple[Iterable[Any], bool]:
        if type(value) is Pickled:
            return [value.value], True
        if isinstance(value, dict) and self._is_thorough:  # loading a state may put its keys in another order
            return sorted(value.items(), key=lambda item: self.of(item[0], 0, True)), True
        if isinstance(value, list | tuple | collections.deque | dict):
            return self._items(value), counts_plain
        if isinstance(value, set | frozenset):
            return [len(value), *sorted(self._items_of_set(value))], counts_plain
        for adapter in () if self._is_thorough else self._adapters:
            if (parts := adapter.parts_of(value)) is not None:
                return [each for each in parts if not callable(each)], True
        # Asking a loader for its state may start its workers.
        if (self._is_thorough or not is_loader(value)) and (found := stateful(value)):
            return [found.get()], True
        for adapter in self._adapters:
            if split := adapter.split(value):
                return split[1].values(), counts_plain
        is_own = is_record(type(value)) or is_user_module(type(value).__module__) or is_simulation(value)
        return _attributes(value), counts_plain and (is_own or self._is_thorough)

    def _items(self, items: Any) -> Iterable[Any]:
        view: Any = items.items() if isinstance(items, Mapping) else items
        if self._is_thorough or len(items) <= _LONG:
            return list(view)
        return [len(items), *itertools.islice(view, _ENDS), *itertools.islice(reversed(view), _ENDS)]

    def _items_of_set(self, items: Any) -> Iterable[bytes]:
        return (self.of(each, 0, True) for each in items) if self._is_thorough or len(items) <= _LONG else ()

    def _of_array(self, adapter: Adapter, array: Any) -> bytes:
        described = adapter.describe(array)
        if not self._is_thorough:
            if described.identity in self._skipped:
                return b""
            if not adapter.is_writable(array):
                return b"%d" % id(array)
            if not (self._may_wait or adapter.is_on_host(described.source)):
                return b"%d %d" % (id(array), adapter.count_of_writes(array))
            if (size := math.prod(described.source.shape)) > _SMALL:
                described = adapter.describe(adapter.sample(described.source, size // _SAMPLE | 1))
        digest = xxhash.xxh3_64_digest(_bytes_of(adapter, described))
        return f"{described.dtype}{tuple(array.shape)}".encode() + digest


def _bytes_of(adapter: Adapter, described: Described) -> Any:
    carrier, source = DTYPES[described.dtype].carrier, described.source
    is_small = math.prod(described.shape) <= _SMALL and adapter.form_of(source) is not None
    if is_small and adapter.is_on_host(source) and carrier.name == described.dtype:
        return np.asarray(adapter.stack([source])).tobytes()  # a copy, since numpy would pin a tensor's size
    memory = aligned_array(described.shape, carrier)
    adapter.copy([described.source], [adapter.target(memory, described.dtype)])
    return memory.reshape(-1).data


def _attributes(value: Any) -> list[Any]:
    attributes = getattr(value, "__dict__", {})
    slots = [
        name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if name[0] != "_"
    ]
    return [
        *(attributes[name] for name in sorted(attributes)),
        *(getattr(value, name, None) for name in slots),
    ]


def is_loader(value: Any) -> bool:
    """An iterable that is no container and no model."""
    return hasattr(type(value), "__iter__") and not (callable(value) or hasattr(type(value), "__setitem__"))


def is_simulation(value: Any) -> bool:
    """An environment, as reinforcement learning knows them."""
    return hasattr(type(value), "step") and hasattr(type(value), "reset")
