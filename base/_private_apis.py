"""Telling the user when a library lacks one of the private names that private_apis.txt lists."""

import contextlib
import importlib.util
import inspect
import pkgutil
import re
import sys
from collections import defaultdict
from collections.abc import Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ._log import log

# Each entry and what depends on it, by the module that it waits for.
unchecked: dict[str, dict[str, str]] = defaultdict(dict)

with contextlib.suppress(OSError):  # a bundler may leave out all but the code
    _text = (pkgutil.get_data(__name__, "private_apis.txt") or b"").decode()
    for _purpose, _entries in re.findall(r"^\[(.*)\]\n([^#[]*)", _text, re.MULTILINE):
        for _entry in _entries.split():
            unchecked[_entry.partition(":" if ":" in _entry else ".")[0]][_entry] = _purpose


def warn_of_missing_apis() -> None:
    """Warn, once, of each name that a library which the program has imported lacks. It never raises."""
    for module in filter(_is_imported, list(unchecked)):
        for entry, purpose in unchecked.pop(module, {}).items():
            with contextlib.suppress(Exception):
                if not is_present(entry) and ("._cuda_" not in entry or sys.modules["torch"].version.cuda):
                    lacks = f"this version of {module.partition('.')[0]} lacks {entry.replace(':', '.')}"
                    log.warning(f"{lacks}, which {purpose} depends on: upgrade stepkeeper")


def _is_imported(name: str) -> bool:
    """In full: not a stub, not a lazy module that a look would load, and not in mid-import on any thread."""
    module = sys.modules.get(name)
    spec = module.__spec__ if type(module) is ModuleType else None
    if spec is None or getattr(spec, "_initializing", False):
        return False
    return "." not in name or _is_imported(name.rpartition(".")[0])


def is_present(entry: str) -> bool:
    """Of a module that is imported."""
    module, _, path = entry.partition(":")
    if not path:
        parent = module.rpartition(".")[0]
        return (not parent or is_present(parent)) and importlib.util.find_spec(module) is not None
    owner: Any = sys.modules[module]
    *parents, name = path.split(".")
    for parent in parents:
        owner = getattr(owner, parent, None)
    if isinstance(owner, Mapping):
        return name in owner
    # An attribute of instances shows only in the code that sets it, which Jupyter for one replaces.
    setter = inspect.unwrap(owner.__init__ if isinstance(owner, type) else owner)  # type: ignore[misc]
    is_replaced = isinstance(setter, FunctionType) and setter.__module__ != owner.__module__
    return hasattr(owner, name) or is_replaced or _mentions(getattr(setter, "__code__", None), name)


def _mentions(code: object, name: str) -> bool:
    if not isinstance(code, CodeType):
        return False
    return name in (*code.co_names, *code.co_consts) or any(
        _mentions(inner, name) for inner in code.co_consts
    )
