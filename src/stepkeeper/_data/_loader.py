"""What can be learnt about a user's loader from the outside."""

import contextlib
import itertools
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from stepkeeper._frameworks import adapters, array_adapter, stateful
from stepkeeper.checkpoint import UnstorableError, encode, walk

from ._streams import Streams, is_generator, rewound

# Far enough for wrapper.loader.batch_sampler.sampler.generator.
_MAX_DEPTH = 4
_MAX_PARTS = 200


class Loader:
    """A loader, with the samplers, datasets and generators that its attributes lead to."""

    def __init__(self, loader: Iterable[Any], shared_generators: Iterable[Any]) -> None:
        self.loader = loader
        self.stateful = stateful(loader)
        self._parts = dict(_parts_of(loader))
        shared = {id(each) for each in shared_generators}
        self.all_generators = {path: part for path, part in self._parts.items() if is_generator(part)}
        self.generators = {path: each for path, each in self.all_generators.items() if id(each) not in shared}

    def set_epoch(self, epoch: int) -> None:
        for part in self._parts.values():
            if callable(getattr(type(part), "set_epoch", None)):
                part.set_epoch(epoch)

    def is_same_as(self, other: "Loader") -> bool:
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
    """A hash of a batch's values, or None for a batch that a checkpoint could not describe."""
    try:
        entries = encode({"batch": dict(batch) if isinstance(batch, Mapping) else batch})
    except (UnstorableError, RuntimeError):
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


def _parts_of(loader: Any) -> Iterator[tuple[str, Any]]:
    """The nearest come first, so each is named by its shortest path."""
    for path, part in itertools.islice(walk(loader, _attributes, breadth_first=True), _MAX_PARTS):
        if len(path) > _MAX_DEPTH:
            return
        yield ".".join(map(str, ("loader", *path))), part


def _attributes(part: Any) -> Iterator[tuple[str, Any]]:
    for name, child in getattr(part, "__dict__", {}).items() if _is_worth_opening(part) else ():
        # A running iterator comes and goes, and would change the paths.
        if is_generator(child) or (_is_worth_opening(child) and name != "_iterator"):
            yield name, child


def _is_worth_opening(value: Any) -> bool:
    opaque = isinstance(value, type | types.ModuleType | types.FunctionType) or array_adapter(type(value))
    return not opaque and type(value).__dictoffset__ != 0 and not is_generator(value)
