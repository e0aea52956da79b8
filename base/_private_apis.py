"""Telling the user when a library lacks one of the private names that private_apis.txt lists."""

import importlib.util
import inspect
import pkgutil
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType
from typing import Any

from ._log import log


def listed_apis() -> Iterator[tuple[str, str]]:
    """Each entry, and what depends on it."""
    text = pkgutil.get_data(__name__, "private_apis.txt") or b""
    for purpose, entries in re.findall(r"^\[(.*)\]\n([^#[]*)", text.decode(), re.MULTILINE):
        yield from ((entry, purpose) for entry in entries.split())


_unchecked: dict[str, list[tuple[str, str]]] = defaultdict(list)  # by the module that they wait for
for _entry, _purpose in listed_apis():
    _unchecked[_entry.partition(":" if ":" in _entry else ".")[0]].append((_entry, _purpose))


def warn_of_missing_apis() -> None:
    """Warn, once, of each name that a library which the program has imported lacks."""
    for module in filter(sys.modules.get, list(_unchecked)):
        for entry, purpose in _unchecked.pop(module, ()):
            if not is_present(entry) and ("._cuda_" not in entry or sys.modules["torch"].version.cuda):
                lacks = f"this version of {module.partition('.')[0]} lacks {entry.replace(':', '.')}"
                log.warning(f"{lacks}, which {purpose} depends on: upgrade stepkeeper")


def is_present(entry: str) -> bool:
    module, _, path = entry.partition(":")
    if not path:
        try:
            return importlib.util.find_spec(module) is not None
        except ImportError:
            return False
    owner: Any = importlib.import_module(module)  # which waits, if another thread is still importing it
    *parents, name = path.split(".")
    for parent in parents:
        owner = getattr(owner, parent, None)
    if isinstance(owner, dict):
        return name in owner
    # An attribute of instances shows only in the code that sets it.
    setter = inspect.unwrap(owner.__init__ if isinstance(owner, type) else owner)  # type: ignore[misc]
    return hasattr(owner, name) or _mentions(getattr(setter, "__code__", None), name)


def _mentions(code: object, name: str) -> bool:
    if not isinstance(code, CodeType):
        return False
    return name in code.co_names or any(_mentions(inner, name) for inner in code.co_consts)
