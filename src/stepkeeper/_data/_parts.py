"""Looking inside a loader for its samplers, datasets and random generators, and inside a batch."""

import contextlib
import functools
import gc
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from stepkeeper._base import is_user_module
from stepkeeper._frameworks import adapters, array_adapter
from stepkeeper.checkpoint import contents_of, walk

from ._streams import is_generator

# Far enough for wrapper.loader.batch_sampler.sampler.generator.
_MAX_DEPTH = 4
_MAX_PARTS = 200
# The search for generators goes on to loader.dataset.datasets[0].transform.transforms[2].rng.
_SEARCH_DEPTH, _SEARCH_PARTS = 9, 500
_BATCH_DEPTH = 3  # far enough for batch.store.mapping[key]
_SHORT = 32  # a longer container holds data


def parts_of(loader: Any) -> dict[str, Any]:
    """What its attributes lead to. The nearest come first, so each is named by its shortest path."""
    return dict(_named(walk(loader, _attributes, breadth_first=True), _MAX_DEPTH, _MAX_PARTS))


def generators_behind(value: Any) -> dict[str, Any]:
    """Also those in lists, closures and suspended functions, and the globals that the user's code names."""
    found = _named(walk(value, _references, breadth_first=True), _SEARCH_DEPTH, _SEARCH_PARTS)
    return {path: part for path, part in found if is_generator(part)}


def global_and_own_generators(value: Any) -> dict[str, Any]:
    shared = {name: each for adapter in adapters() for name, each in adapter.global_generators().items()}
    return shared | generators_behind(value)


def arrays_in(batch: Any) -> list[Any]:
    """Those in its containers and attributes, as a batch of a class of its own has them."""

    def inside(part: Any) -> Iterable[tuple[Any, Any]]:
        attributes = getattr(part, "__dict__", {}).items() if _is_worth_opening(part) else ()
        return itertools.islice(contents_of(part) or attributes, _SHORT)

    found = _named(walk(batch, inside, breadth_first=True), _BATCH_DEPTH, _MAX_PARTS)
    return [part for _, part in found if array_adapter(type(part))]


def _named(found: Iterable[tuple[Any, Any]], max_depth: int, most: int) -> Iterator[tuple[str, Any]]:
    for path, part in itertools.islice(found, most):
        if len(path) > max_depth:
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


def _references(part: Any) -> Iterable[tuple[Any, Any]]:
    kind = type(part)
    if kind in (list, tuple, dict):
        return () if len(part) > _SHORT else (part.items() if kind is dict else enumerate(part))
    if kind is types.FunctionType:
        return _named_by(part) if is_user_module(part.__module__) else ()
    if kind is types.GeneratorType:
        frame = part.gi_frame
        return [*frame.f_locals.items(), *_globals_named(part.gi_code, frame.f_globals)] if frame else ()
    if (
        kind in (types.MethodType, functools.partial, zip, map, filter, enumerate)
        or kind.__module__ == "itertools"
    ):
        return enumerate(gc.get_referents(part))
    if not _is_worth_opening(part):
        return ()
    attributes = [
        (name, child) for name, child in getattr(part, "__dict__", {}).items() if name != "_iterator"
    ]
    own_classes = [each for each in kind.__mro__ if is_user_module(each.__module__)]
    members = [member for each in own_classes for member in vars(each).items() if member[0] != "__init__"]
    return [*attributes, *((name, each) for name, each in members if type(each) is types.FunctionType)]


def _named_by(function: Any) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            yield name, cell.cell_contents
    yield from _globals_named(function.__code__, function.__globals__)


def _globals_named(code: types.CodeType, namespace: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    if is_user_module(namespace.get("__name__")):
        yield from ((name, namespace[name]) for name in code.co_names if name in namespace)
        for inner in code.co_consts:
            yield from _globals_named(inner, namespace) if type(inner) is types.CodeType else ()
