"""What can be learnt about a user's loader from the outside."""

import contextlib
import io
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import xxhash

from stepkeeper._base import is_user_module
from stepkeeper._frameworks import (
    Attributes,
    DataTools,
    IndexedPass,
    Split,
    adapters,
    array_adapter,
    stateful,
)
from stepkeeper.checkpoint import PLAIN_TYPES, AttributeChanges, UnstorableError, encode

from ._parts import arrays_in, generators_behind, global_and_own_generators, parts_of
from ._streams import Streams, is_generator, rewound

# An attribute of a loader with more elements than this is its data, which is not saved.
_MOST_ELEMENTS, _MOST_ITEMS = 1 << 22, 100_000


class Loader:
    """A loader, with the samplers, datasets and generators that it leads to."""

    def __init__(
        self,
        loader: Iterable[Any],
        shared_generators: Iterable[Any],
        epoch: int = 0,
        program_sets_epoch: bool = False,
    ) -> None:
        self.loader, self._epoch, self._program_sets_epoch = loader, epoch, program_sets_epoch
        self.may_draw = not (type(loader) in (list, tuple, range) or array_adapter(type(loader)))
        self.parts = parts_of(loader)
        is_lossy = any(
            adapter.has_lossy_state(part) for adapter in adapters() for part in self.parts.values()
        )
        self.stateful = None if is_lossy else stateful(loader)
        self.all_generators = {path: part for path, part in self.parts.items() if is_generator(part)}
        near = {id(each) for each in self.all_generators.values()}
        further = generators_behind(loader) if self.may_draw else {}
        self.all_generators |= {path: each for path, each in further.items() if id(each) not in near}
        shared = {id(each) for each in shared_generators}
        self.generators = {path: each for path, each in self.all_generators.items() if id(each) not in shared}
        self._layers, self.look_ahead = _unwrap(loader)
        self.is_wrapped = len(self._layers) > 1
        # One that `iter` does not start over. A class that is its own iterator usually does.
        resets = getattr(getattr(getattr(type(loader), "__iter__", None), "__code__", None), "co_names", ())
        self.is_iterator = isinstance(loader, Iterator) and not (self.stateful or resets)
        self._iterators = self._held_iterators()
        self.split = None if self.is_iterator else self._find_split()

    def indexed_pass(self, taken: Callable[[], int]) -> IndexedPass | None:
        inner = self._layers[-1]
        # A loader that goes to its place by its own state has only its workers followed.
        if self.stateful and not getattr(inner, "num_workers", 0):
            return None
        tools = DataTools(global_and_own_generators, fingerprint)
        passes = (adapter.indexed_pass(inner, tools, taken, self.look_ahead) for adapter in adapters())
        return next(filter(None, passes), None)

    def groups(self, batches: Iterator[Any], size: int) -> Iterator[list[Any]]:
        for layer in self._layers:
            for adapter in adapters():
                if groups := adapter.groups(layer, batches, size):
                    return groups
        return iter(lambda: list(islice(batches, size)), [])

    def memory(self) -> AttributeChanges:
        """What the user's own loaders and samplers keep from pass to pass: a count, or an order."""
        parts = {} if self.is_iterator else self._own_iterables()  # an iterator is read again from its start
        return AttributeChanges(
            {path: Attributes(vars(part), _is_remembered) for path, part in parts.items()}
        )

    def flaws(self) -> list[str]:
        """What a resume would get wrong, though the loader has a state of its own."""
        found = (adapter.flaw_of(self.loader) for adapter in adapters() if self.stateful)
        return list(filter(None, found))

    def kept_iterators(self) -> list[str]:
        """Those in its attributes that were there before this pass, and still are."""
        return [path for path, each in self._held_iterators().items() if self._iterators.get(path) is each]

    def late_generators(self) -> list[str]:
        """Those that its dataset has made since this pass began, and keeps."""
        known = set(map(id, self.all_generators.values()))
        found = generators_behind(self._layers[-1]).items()
        return [path for path, each in found if id(each) not in known and "sampler" not in path]

    def _find_split(self) -> Split | None:
        """A wrapper of the user's that is as long as the loader in it hands its batches on one for one."""
        found = [
            (part, each)
            for part in self.parts.values()
            for adapter in adapters()
            if (each := adapter.split_of(part))
        ]
        if len(found) == 1 and operator.length_hint(self.loader, -1) == len(found[0][0]):
            return found[0][1]
        return None

    def _own_iterables(self) -> dict[str, Any]:
        own = {path: part for path, part in self.parts.items() if is_user_module(type(part).__module__)}
        return {
            path: part
            for path, part in own.items()
            if hasattr(part, "__dict__") and hasattr(type(part), "__iter__") and not self.stateful
        }

    def _held_iterators(self) -> dict[str, Any]:
        return {
            f"{path}.{name}": each
            for path, part in ({} if self.is_iterator else self._own_iterables()).items()
            for name, each in vars(part).items()
            if isinstance(each, Iterator) and not isinstance(each, io.IOBase) and name != "_iterator"
        }

    def catch_up(self, passes: int, is_lasting: bool) -> None:
        """In a new process, where an unbroken run would have been through `passes` already."""
        for adapter in adapters():
            for part in () if self.stateful else self.parts.values():
                adapter.drop_loaded_state(part, is_first_pass=not passes)
            if is_lasting:
                adapter.skip_passes(self._layers[-1], passes)

    def drop_own_state(self) -> None:
        """Forget what a restore of the run's state has loaded into it."""
        for adapter in adapters():
            for part in self.parts.values():
                adapter.drop_loaded_state(part, is_first_pass=False)

    def set_epoch(self) -> None:
        # A wrapper such as Accelerate's counts its passes, and must be told whatever the program does.
        for part in self._layers[:-1] if self._program_sets_epoch else self.parts.values():
            if callable(getattr(type(part), "set_epoch", None)):
                part.set_epoch(self._epoch)

    def has_generators_of(self, other: Loader) -> bool:
        """Whether the randomness and the state that carry from epoch to epoch live in the same objects."""
        if self.stateful:
            return self.loader is other.loader
        return all(each is other.generators.get(path) for path, each in self.generators.items())


def guard_loaders() -> None:
    """Have the workers of every loader survive a signal, and starting them draw nothing."""
    for adapter in adapters():
        adapter.guard_loaders(lambda each: rewound(Streams({}).generators() | Loader(each, ()).generators))


def release_loaders(end_workers: bool) -> None:
    for adapter in adapters():
        adapter.release_loaders(end_workers)


def generators_of_all_loaders() -> dict[str, Any]:
    """Also of those that the run is never shown."""
    return {name: each for adapter in adapters() for name, each in adapter.loader_generators().items()}


def fingerprint(batch: Any) -> str | None:
    """A hash of a batch's values or, if a checkpoint could not describe it, of its arrays. Or else None."""
    if (digest := _hash_of(dict(batch) if isinstance(batch, Mapping) else batch)) is not None:
        return digest
    arrays = arrays_in(batch)
    return _hash_of(arrays) if arrays else None


def _hash_of(value: Any) -> str | None:
    try:
        # With no tables, whose stacks would have to be copied to be read.
        entries = encode({"batch": value}, makes_tables=False)
    except UnstorableError, RuntimeError:
        return None
    digest = xxhash.xxh3_64()
    for entry in entries.values():
        digest.update(ascii(entry.tree).encode())
        for leaf, source in zip(entry.leaves, entry.sources, strict=True):
            # Only arrays on the host count: reading a device would make the training thread wait.
            if leaf.adapter.is_on_host(source):
                with contextlib.suppress(TypeError, RuntimeError):
                    digest.update(np.asarray(source).flat[:4096].tobytes())
    return digest.hexdigest()


def _unwrap(loader: Any) -> tuple[list[Any], int]:
    """The loader, and those inside it whose batches it hands on one for one. Also how far it looks ahead."""
    layers, look_ahead = [loader], 0
    while True:
        found = next(filter(None, (adapter.wrapped_loader(layers[-1]) for adapter in adapters())), None)
        if found is None and type(layers[-1]).__module__.startswith("tqdm."):
            found = layers[-1].iterable, 0
        if found is None:
            return layers, look_ahead
        layers.append(found[0])
        look_ahead += found[1]


def _is_remembered(name: str, value: Any) -> bool:
    if array_adapter(type(value)):
        return math.prod(value.shape) <= _MOST_ELEMENTS
    if type(value) in (list, dict):
        is_flat = type(value) is list and all(type(each) in PLAIN_TYPES for each in value[:1])
        return len(value) <= (_MOST_ELEMENTS if is_flat else _MOST_ITEMS)
    return type(value) in PLAIN_TYPES
