"""Finding the adapter for a value: that of a library which is loaded, or one that the user registered."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from stepkeeper._base import warn_of_missing_apis

from ._adapter import Adapter, Stateful

T = TypeVar("T")

_MODULES = {"random": "._random", "numpy": "._numpy", "torch": ".torch._adapter", "jax": "._jax"}
LIBRARIES = tuple(_MODULES)


@functools.cache
def adapter(library: str) -> Adapter:
    if library not in LIBRARIES:
        raise ValueError(f"unknown kind of value {library!r}")
    warn_of_missing_apis()
    found: Adapter = importlib.import_module(_MODULES[library], __package__).ADAPTER
    return found


def adapters() -> list[Adapter]:
    """The adapters of the libraries that the program has imported."""
    return [adapter(library) for library in LIBRARIES if sys.modules.get(library)]


class Registration(NamedTuple):
    """The arguments of `register_adapter`."""

    get_state: Callable[[Any], Any]
    set_state: Callable[[Any, Any], object] | None
    from_state: Callable[[Any], Any] | None


_registrations: dict[type, Registration] = {}


def register_adapter(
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
        get_state: returns what to store of an instance: arrays, numbers, strings, lists and dicts.
        set_state: called with the live instance and the stored state, to restore it in place. It serves
            subclasses too.
        from_state: builds a new instance from the stored state, which replaces the live one.
    """
    if not isinstance(kind, type):
        raise TypeError(f"register_adapter takes a class, not an instance of one; got {kind!r:.80}")
    is_plain_array = _library_of(kind) and not any(map(_library_of, kind.__bases__))
    if kind.__module__ == "builtins" or is_plain_array:
        raise TypeError(f"{kind.__name__} cannot have an adapter, since states are made of it")
    if (set_state is None) == (from_state is None):
        raise TypeError("pass either set_state=, to restore in place, or from_state=, to build anew")
    if not callable(get_state) or not callable(set_state or from_state):
        raise TypeError("get_state, set_state and from_state must be functions")
    _registrations[kind] = Registration(get_state, set_state, from_state)
    _array_adapter.cache_clear()


def registered(kind: type) -> Registration | None:
    for base in kind.__mro__ if _registrations else ():
        found = _registrations.get(base)
        if found and (found.set_state or base is kind):  # `from_state` would turn a subclass into its base
            return found
    return None


def _library_of(kind: type) -> Adapter | None:
    return next((each for each in adapters() if each.is_array(kind)), None)


@functools.lru_cache(maxsize=1024)
def _array_adapter(kind: type) -> Adapter | None:
    return None if registered(kind) else _library_of(kind)


array_adapter: Callable[[type], Adapter | None] = _array_adapter  # mypy takes no class for hashable


def stateful(value: Any) -> Stateful | None:
    kind = type(value)
    if (own := registered(kind)) and own.set_state:
        get, set_ = functools.partial(own.get_state, value), functools.partial(own.set_state, value)
        return Stateful("state_dict", get, set_)
    for each in adapters():
        if found := each.stateful(value):
            return found
    may_have_methods = hasattr(kind, "state_dict") or hasattr(kind, "__getattr__")
    if may_have_methods or "state_dict" in getattr(value, "__dict__", ()):
        save, load = getattr(value, "state_dict", None), getattr(value, "load_state_dict", None)
        if callable(save) and callable(load) and not isinstance(value, type):
            return Stateful("state_dict", save, load)
    return None
