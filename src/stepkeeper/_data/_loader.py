"""What can be learnt about a user's loader from the outside."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from stepkeeper._data._streams import Streams, is_generator, set_states, states_of
from stepkeeper._frameworks._adapter import array_adapter, stateful
from stepkeeper.checkpoint._errors import UnstorableError
from stepkeeper.checkpoint._state._encode import encode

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


def starting_draws_nothing(get_iterator: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap a DataLoader's `_get_iterator`, which draws a seed in two cases that only a new process meets.

    Persistent workers are seeded once, when they start, and an unbroken run has them running already.
    torchdata's loader takes up a loaded state only at its next `iter`, and then draws the seed of that pass
    a second time. Under a trainer that owns the loop, that is after the streams have been restored.
    """

    @functools.wraps(get_iterator)
    def start(loader: Any) -> Any:
        if loader.persistent_workers and not hasattr(loader, "next_iter_state"):
            generators = Streams({}).generators() | Loader(loader, ()).generators
            before = states_of(generators)
            iterator = get_iterator(loader)
            set_states(generators, before)
            iterator._reset(loader)  # as every later pass begins
            return iterator
        is_resuming = getattr(loader, "next_iter_state", None) is not None
        with sys.modules["torch"].random.fork_rng(devices=[], enabled=is_resuming):
            return get_iterator(loader)

    return start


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
            # Only what is at hand: reading a device would make the training thread wait.
            if leaf.adapter.library == "numpy" or getattr(source, "is_cpu", False):
                with contextlib.suppress(TypeError, RuntimeError):
                    digest.update(np.asarray(source).flat[:4096].tobytes())
    return digest.hexdigest()


def _parts_of(loader: Any) -> Iterator[tuple[str, Any]]:
    seen = {id(loader)}
    level = [("loader", loader)]
    for _ in range(_MAX_DEPTH + 1):
        yield from level
        deeper = []
        for path, part in level:
            attributes = getattr(part, "__dict__", {}) if _is_worth_opening(part) else {}
            for name, child in attributes.items():
                # A running iterator comes and goes, and would change the paths.
                wanted = is_generator(child) or (_is_worth_opening(child) and name != "_iterator")
                if wanted and id(child) not in seen and len(seen) < _MAX_PARTS:
                    seen.add(id(child))
                    deeper.append((f"{path}.{name}", child))
        level = deeper


def _is_worth_opening(value: Any) -> bool:
    opaque = isinstance(value, type | types.ModuleType | types.FunctionType) or array_adapter(type(value))
    return not opaque and type(value).__dictoffset__ != 0 and not is_generator(value)
