"""`Pickled`: the one way for pickled bytes into a checkpoint, and out of it."""

import collections
import copy
import copyreg
import functools
import inspect
import io
import pickle
import sys
import threading
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from stepkeeper._frameworks import adapters, array_adapter, parts_of, stateful

_PROTOCOL = 5
_PART = "/part #"
# A buffer this large is stored as an array of its own, which spares a copy.
_LARGE_BYTES = 1 << 16
_CONTAINERS = (list, dict, set, collections.deque)
# These belong to the process, so a restore takes the live object's.
_OF_THE_PROCESS = (types.ModuleType, io.IOBase, type(threading.Lock()), type(threading.RLock()))
_BLANK_MAKERS = (vars(copyreg)["__newobj__"], vars(copyreg)["__newobj_ex__"])


class Pickled[T]:
    """In a state, marks an object that only pickle can store. It is restored in place.

        state = {"agent": agent, "envs": Pickled(envs), "buffer": Pickled(buffer)}

    Loading pickled bytes can run any code, so restore only checkpoints that you trust into one. Nothing
    else in stepkeeper loads them.

    Args:
        value: an environment, a replay buffer or an estimator, say. What it shares with the rest of the
            state stays shared. Its lambdas, files and locks are not stored: it keeps those that it has.
    """

    def __init__(self, value: T) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"Pickled({self.value!r})"


class _Parts(NamedTuple):
    """What pickle would build an object from."""

    make: Callable[..., Any] | None
    args: tuple[Any, ...]
    state: Any = None
    items: Any = None
    pairs: Any = None


def dump(value: Any, shared: Mapping[str, Any]) -> list[Any]:
    """The pickle, and then its large buffers. Raises TypeError, with the reason, if there can be none.

    The objects in `shared` are stored by their names.
    """
    return _Pickler(value, shared).run()


def plan_load(value: Any, shared: Mapping[str, Any], buffers: list[Any]) -> Callable[[], None]:
    """Unpickle what `dump` gave, and return the function that puts it into `value`."""
    live = _Pickler(value, shared)
    live.run()  # which finds its lambdas and files
    references = _References(live)
    parts = _Parts(*_Unpickler(buffers, references).load())
    built = parts.make(*parts.args) if parts.make else None

    def load() -> None:
        for write in references.writes:
            write()
        _fill(value, parts, built)

    return load


def _parts_of(value: Any) -> _Parts:
    if type(value) in _CONTAINERS:
        is_dict = type(value) is dict
        return _Parts(None, (), pairs=list(value.items())) if is_dict else _Parts(None, (), items=list(value))
    reduced = value.__reduce_ex__(_PROTOCOL)
    if isinstance(reduced, str):
        raise TypeError("pickle stores only its name")
    make, args, state, items, pairs = _Parts(*reduced[:5])
    has_attributes = hasattr(value, "__dict__")
    if isinstance(value, tuple) or not (has_attributes or state or isinstance(value, _CONTAINERS)):
        raise TypeError(f"a {type(value).__name__} cannot be restored in place; wrap a list that holds it")
    if make in _BLANK_MAKERS or not has_attributes:
        make, args = None, ()
    return _Parts(make, args, state, items and list(items), pairs and list(pairs))


def _fill(value: Any, parts: _Parts, built: Any) -> None:
    attributes = getattr(value, "__dict__", {})
    # A class that chooses what to store may leave out attributes that it goes on needing.
    if inspect.getattr_static(type(value), "__getstate__") is vars(object)["__getstate__"]:
        attributes.clear()
    attributes.update(getattr(built, "__dict__", {}))
    if parts.state is not None and hasattr(type(value), "__setstate__"):
        value.__setstate__(parts.state)
    elif parts.state is not None:
        in_dict, in_slots = parts.state if isinstance(parts.state, tuple) else (parts.state, {})
        attributes.update(in_dict or {})
        for name, field in in_slots.items():
            object.__setattr__(value, name, field)
    if isinstance(value, _CONTAINERS):
        value.clear()
        contents = parts.pairs or parts.items or built or ()
        (value.update if isinstance(value, dict | set) else value.extend)(contents)


def _live(name: str, copied: Any = None) -> Any:
    """Stands in a pickle for an object of the running program. `_Unpickler` puts a look-up in its place."""
    raise pickle.UnpicklingError(f"{name} is a part of the program that saved this")


class _Pickler(pickle.Pickler):
    def __init__(self, value: Any, shared: Mapping[str, Any]) -> None:
        self._file, self._value = io.BytesIO(), value
        self._large: list[memoryview] = []
        # Not a method, which would keep the pickler and all that it has seen in a cycle.
        super().__init__(self._file, _PROTOCOL, buffer_callback=functools.partial(_is_in_band, self._large))
        streams = {name: each for adapter in adapters() for name, each in adapter.global_generators().items()}
        self.referred = {**streams, **_with_parts(shared), "itself": value}
        self.used: set[str] = set()
        self._names = {id(each): name for name, each in self.referred.items()}
        self._counts: collections.Counter[str] = collections.Counter()

    def run(self) -> list[Any]:
        try:
            _refuse_if_forgetful(self._value)
            self.dump(tuple(_parts_of(self._value)))
        except (pickle.PicklingError, AttributeError, RuntimeError, ValueError) as error:
            raise TypeError(str(error)) from None
        return [self._file.getbuffer(), *self._large]

    def reducer_override(self, value: Any) -> Any:
        if id(value) not in self._names and (label := _label_if_unpicklable(value)):
            self._counts[label] += 1
            self._names[id(value)] = name = f"{label} #{self._counts[label]}"
            self.referred[name] = value
        if name := self._names.get(id(value), ""):
            self.used.add(name)
            # A bare array may be shared only by chance, as the last observation is with a replay buffer.
            is_bare = array_adapter(type(value)) and _PART not in name
            return _live, (name, copy.deepcopy(value)) if is_bare else (name,)
        if adapter := array_adapter(type(value)):
            return adapter.reduced(value) or NotImplemented
        _refuse_if_forgetful(value)
        return NotImplemented


def _with_parts(shared: Mapping[str, Any]) -> dict[str, Any]:
    """With the layers and parameters of models, and without the values that a restore rebuilds."""
    found = {}
    for path, each in shared.items():
        if array_adapter(type(each)) or stateful(each):
            found[path] = each
        elif type(each) is Pickled:
            found[path] = each.value
        found |= {
            f"{path}{_PART}{at}": part for at, part in enumerate(parts_of(each) or ()) if part is not each
        }
    return found


def _is_in_band(large: list[memoryview], buffer: pickle.PickleBuffer) -> bool:
    if (memory := buffer.raw()).nbytes < _LARGE_BYTES:
        return True
    large.append(memory)
    return False


def _label_if_unpicklable(value: Any) -> str | None:
    if isinstance(value, types.FunctionType | type):
        found: Any = sys.modules.get(value.__module__)
        for part in value.__qualname__.split("."):
            found = getattr(found, part, None)
        is_built_in = value.__module__ == "builtins"
        return None if found is value or is_built_in else value.__qualname__
    return type(value).__name__ if isinstance(value, _OF_THE_PROCESS) else None


def _refuse_if_forgetful(value: Any) -> None:
    if _is_forgetful(type(value)):  # type: ignore[arg-type]
        raise TypeError(
            f"a {type(value).__name__} pickles only the arguments that made it, and would start afresh. "
            "Call stepkeeper.register_adapter with functions that get and set its simulator's state"
        )


@functools.lru_cache(maxsize=256)
def _is_forgetful(kind: type) -> bool:
    """gymnasium's environments for MuJoCo, Box2D and Atari are."""
    return str(getattr(kind.__getstate__, "__qualname__", "")).startswith("EzPickle.")


class _References:
    """What stands in the running program for the objects that a pickle only names."""

    def __init__(self, live: _Pickler) -> None:
        self._referred, self._used = live.referred, live.used
        self.writes: list[Callable[[], None]] = []

    def look_up(self, name: str, copied: Any = None) -> Any:
        if copied is None:
            if name not in self._referred:
                raise LookupError(f"it had {name}, which the program's object lacks")
            return self._referred[name]
        live: Any = self._referred.get(name)
        adapter = array_adapter(type(copied))
        is_built_shared = name in self._used and type(live) is type(copied) and live.shape == copied.shape
        if not (adapter and is_built_shared and adapter.is_writable(live)):
            return copied
        self.writes.append(functools.partial(adapter.write, live, copied))
        return live


class _Unpickler(pickle.Unpickler):
    def __init__(self, buffers: Iterable[Any], references: _References) -> None:
        data, *large = buffers
        super().__init__(io.BytesIO(data), buffers=large)
        self._references = references

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("stepkeeper.") and name == _live.__name__:
            return self._references.look_up
        return super().find_class(module, name)
