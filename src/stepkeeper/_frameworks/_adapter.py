"""What a checkpoint needs to know about a library. Each library has one adapter."""

import functools
import importlib
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

Node = dict[str, Any]  # a JSON object in a manifest's tree
Shape = tuple[int, ...]
Shard = tuple[Shape, Shape]  # the whole array's shape, and where this part starts in it


class Described(NamedTuple):
    """An array as it will be stored."""

    dtype: str  # a key of DTYPES
    shape: Shape
    source: Any  # what `Adapter.copy` reads
    identity: Hashable  # equal for arrays that are tied
    details: Node | None = None  # whatever else it takes to rebuild it
    shard: Shard | None = None


class Stateful(NamedTuple):
    """An object that is restored by handing it back its state."""

    kind: str  # must be the same at restore
    get: Callable[[], Any]
    set: Callable[[Any], object]
    # The live values that a stored state is checked against. The default is `get()`.
    template: Callable[[], Any] | None = None
    # Why a restored state cannot be set, if it cannot.
    objection: Callable[[Any], str | None] | None = None
    # Whether `set` puts arrays on their devices by itself.
    places_arrays: bool = False


class ShardedLike:
    """In a template, stands for a dict of arrays yet to come. Those of this array's shape shard like it."""

    def __init__(self, array: Any) -> None:
        self.array = array


class Stored(Protocol):
    """A stored array, read on demand."""

    @property
    def dtype(self) -> str: ...

    @property
    def shape(self) -> Shape:
        """The whole array's, also when it is stored in shards."""

    def whole(self) -> NDArray[Any]:
        """The array, in its dtype's carrier."""

    def shards(self) -> Sequence[tuple[Shape, Shape, Callable[[], NDArray[Any]]]]:
        """The offsets, shape and reader of each stored part."""


class Adapter:
    library: str

    def is_array(self, kind: type) -> bool:
        return False

    def describe(self, array: Any) -> Described:
        """Raises TypeError, with the reason, for an array that cannot be stored."""
        raise NotImplementedError

    def target(self, memory: NDArray[Any], dtype: str) -> Any:
        """What `copy` writes to, given memory of the stored shape in the dtype's carrier."""
        return memory

    def copy(self, sources: list[Any], targets: list[Any]) -> None:
        raise NotImplementedError

    def build(self, stored: Stored, node: Node, like: Any, place: bool) -> Any:
        """A new array. With `place` it goes where `like` is or, with no `like`, where the saved one was."""
        raise NotImplementedError

    def is_writable(self, array: Any) -> bool:
        return False

    def write(self, array: Any, value: Any) -> None:
        raise NotImplementedError

    def stateful(self, value: Any) -> Stateful | None:
        """How to get and set the state of a random generator, or of an object that needs special care."""
        return None

    def is_generator(self, kind: type) -> bool:
        return False

    def global_generators(self) -> dict[str, Any]:
        """The generators that the library draws from when it is given none."""
        return {}

    def seed(self, generator: Any, seed: int) -> None:
        generator.seed(seed)

    def split(self, value: Any) -> tuple[str, dict[str, Any]] | None:
        """The kind and the parts of another value of this library's, if it can be stored as parts."""
        return None

    def join(self, kind: str, parts: dict[str, Any], like: Any) -> Any:
        """Undo `split`. Raises LookupError, with the reason, if that takes a `like` of the same kind."""
        raise NotImplementedError


_MODULES = {
    "random": "stepkeeper._frameworks._random",
    "numpy": "stepkeeper._frameworks._numpy",
    "torch": "stepkeeper._frameworks.torch._adapter",
    "jax": "stepkeeper._frameworks._jax",
}
LIBRARIES = tuple(_MODULES)


@functools.cache
def adapter(library: str) -> Adapter:
    if library not in LIBRARIES:
        raise ValueError(f"unknown kind of value {library!r}")
    found: Adapter = importlib.import_module(_MODULES[library]).ADAPTER
    return found


def adapters() -> list[Adapter]:
    """The adapters of the libraries that the program has imported."""
    return [adapter(library) for library in LIBRARIES if sys.modules.get(library)]


def _array_adapter(kind: type) -> Adapter | None:
    return next((each for each in adapters() if each.is_array(kind)), None)


array_adapter: Callable[[type], Adapter | None] = functools.lru_cache(maxsize=1024)(_array_adapter)


def stateful(value: Any) -> Stateful | None:
    for each in adapters():
        if found := each.stateful(value):
            return found
    kind = type(value)
    if (
        hasattr(kind, "state_dict")
        or "state_dict" in getattr(value, "__dict__", ())
        or hasattr(kind, "__getattr__")
    ):
        get, set_ = getattr(value, "state_dict", None), getattr(value, "load_state_dict", None)
        if callable(get) and callable(set_) and not isinstance(value, type):
            return Stateful("state_dict", get, set_)
    return None


def dense_order(shape: Shape, strides: Sequence[int]) -> list[int] | None:
    """The axes from the slowest in memory to the fastest, unless that is their own order.

    Kept because kernels, and so the bits of their results, can depend on it.
    """
    if any(stride <= 0 for stride in strides):
        return None
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    return None if order == sorted(order) else order
