"""Finding the adapter for a value: that of a library which is loaded, or one that the user registered."""

import functools
import importlib
import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from stepkeeper._base import warn_of_missing_apis

from ._adapter import Adapter, Stateful, StateObjects
from ._records import Records

# Each library's adapter, and a module that only the real library has: `datasets.py` may be the user's own.
_MODULES = {
    "random": ("._random", "random"),
    "numpy": ("._numpy", "numpy"),
    "keras": ("._keras", "keras.src.models"),  # before its back ends, whose classes it extends
    "torch": (".torch._adapter", "torch"),
    "jax": ("._jax", "jax"),
    "accelerate": ("._accelerate", "accelerate.data_loader"),
    "datasets": ("._datasets", "datasets.iterable_dataset"),
    "tensorflow": ("._tensorflow", "tensorflow.python.data"),
    "omegaconf": ("._omegaconf", "omegaconf.dictconfig"),
    "pydantic": ("._pydantic", "pydantic.main"),
}
_BUILDING_BLOCKS = (object, type(None), bool, int, float, str, list, tuple, dict, OrderedDict)


@functools.cache
def adapter(library: str) -> Adapter:
    if library not in _MODULES:
        raise ValueError(f"unknown kind of value {library!r}")
    warn_of_missing_apis()
    found: Adapter = importlib.import_module(_MODULES[library][0], __package__).ADAPTER
    return found


def adapters() -> list[Adapter]:
    """The adapters of the libraries that the program has imported."""
    return [adapter(library) for library, (_, module) in _MODULES.items() if sys.modules.get(module)]


class Registration(NamedTuple):
    """The arguments of `register_adapter`."""

    get_state: Callable[[Any], Any]
    set_state: Callable[[Any, Any], object] | None
    from_state: Callable[[Any], Any] | None


registrations: dict[type, Registration] = {}


def register_adapter[T](
    kind: type[T],
    get_state: Callable[[T], Any],
    *,
    set_state: Callable[[T, Any], object] | None = None,
    from_state: Callable[[Any], T] | None = None,
) -> None:
    """Let checkpoints store a class that you cannot give `state_dict` and `load_state_dict` methods.

    Call it before the state is saved or restored, with either `set_state` or `from_state`:

        register_adapter(uuid.UUID, str, from_state=uuid.UUID)

    Args:
        kind: the class. A later call for it replaces this one.
        get_state: returns what to store of an instance: arrays, numbers, strings, lists and dicts. It is
            also called on the instance that the program starts with.
        set_state: called with the live instance and the stored state, to restore it in place. It serves
            subclasses too, unless they have a `state_dict`.
        from_state: builds a new instance from the stored state, which replaces the live one.
    """
    if not isinstance(kind, type):
        raise TypeError(f"register_adapter takes a class, not an instance of one; got {kind!r:.80}")
    is_plain_array = array_adapter(kind) and not any(map(array_adapter, kind.__bases__))
    if kind in _BUILDING_BLOCKS or is_plain_array:
        raise TypeError(f"{kind.__name__} cannot have an adapter, since states are made of it")
    if (set_state is None) == (from_state is None):
        raise TypeError("pass either set_state=, to restore in place, or from_state=, to build anew")
    if not callable(get_state) or not callable(set_state or from_state):
        raise TypeError("get_state, set_state and from_state must be functions")
    registrations[kind] = Registration(get_state, set_state, from_state)


def registered(kind: type) -> Registration | None:
    for base in kind.__mro__ if registrations else ():
        found = registrations.get(base)
        if found and (found.set_state or base is kind):  # `from_state` would turn a subclass into its base
            return found
        if "state_dict" in vars(base):  # it knows more of itself than the adapter of a base does
            break
    return None


def _array_adapter(kind: type) -> Adapter | None:
    return next((each for each in adapters() if each.is_array(kind)), None)


array_adapter: Callable[[type], Adapter | None] = functools.lru_cache(maxsize=1024)(_array_adapter)


def parts_of(value: Any) -> list[Any] | None:
    """`Adapter.parts_of`, from the first adapter that takes `value` for a model."""
    return next((parts for each in adapters() if (parts := each.parts_of(value)) is not None), None)


def _records(kind: type) -> Records | None:
    if Records.covers(kind):
        return Records()
    return next(filter(None, (each.records(kind) for each in adapters())), None)


records: Callable[[type], Records | None] = functools.lru_cache(maxsize=1024)(_records)


def stateful(value: Any, objects: StateObjects = dict, saved_as: str | None = None) -> Stateful | None:
    """Of several adapters that know it the first serves, or the one of the kind that it was `saved_as`."""
    kind = type(value)
    if (own := registered(kind)) and own.set_state:
        get, set_ = functools.partial(own.get_state, value), functools.partial(own.set_state, value)
        return Stateful("state_dict", get, set_)
    for each in adapters():
        if (found := each.stateful(value, objects)) and saved_as in (None, found.kind):
            return found
    may_have_methods = hasattr(kind, "state_dict") or hasattr(kind, "__getattr__")
    if may_have_methods or "state_dict" in getattr(value, "__dict__", ()):
        save, load = getattr(value, "state_dict", None), getattr(value, "load_state_dict", None)
        # A `__getattr__` may answer any name, as flax's `Rngs` does with a stream that a call draws from.
        is_declared = hasattr(kind, "state_dict") or "state_dict" in getattr(value, "__dict__", ())
        are_methods = is_declared or inspect.isroutine(save) or isinstance(save, functools.partial)
        if are_methods and callable(save) and callable(load) and not isinstance(value, type):
            return Stateful("state_dict", save, load)
    return None
