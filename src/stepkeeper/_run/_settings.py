"""The plain values of a state as the program builds them, and how two such records differ."""

import enum
import itertools
import json
import os
import re
import sys
from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np

from stepkeeper._data import is_generator
from stepkeeper._frameworks import Edit, parts_of, stateful
from stepkeeper.checkpoint import PLAIN_TYPES, contents_of, is_loader, is_record

# Longer containers, and what lies past this many values, are data and not settings.
_LONGEST, _MOST_VALUES, _DEEPEST = 500, 5000, 12
_MOST_BYTES = 1500  # of one value

_NAMED_AS_MADE = re.compile(r"(^|_)(id|uuid|pid|host|hostname|port|time|timestamp|date)$", re.IGNORECASE)
_MOST_TYPED_DIGITS = 5


def outline(value: Any, skipped: Container[int] = ()) -> Any:
    """`value` as JSON would give it back, with None for whatever is no setting or has an id in `skipped`."""
    count = itertools.count()

    def of(value: Any, depth: int) -> Any:
        if isinstance(value, np.number | np.bool):
            value = value.item()
        if isinstance(value, enum.Enum | os.PathLike):
            return str(value)
        if type(value) in PLAIN_TYPES:
            return value if sys.getsizeof(value) <= _MOST_BYTES else None
        if id(value) in skipped or depth > _DEEPEST or next(count) > _MOST_VALUES:
            return None
        if found := stateful(value):
            return of(found.get(), depth + 1) if _may_have_settings(value) else None
        items = list(itertools.islice(contents_of(value), _LONGEST + 1))
        if len(items) > _LONGEST:
            return None
        if isinstance(value, list | tuple):
            return [of(each, depth + 1) for _, each in items]
        if isinstance(value, Mapping) or is_record(type(value)):
            return {str(key): of(each, depth + 1) for key, each in items}
        return None

    return of(value, 0)


def _may_have_settings(value: Any) -> bool:
    is_model = parts_of(value) is not None
    return not (is_model or is_loader(value) or is_generator(value))


def edits_between(old: Any, new: Any, keys: tuple[str, ...] = ()) -> Iterator[Edit]:
    """Of two outlines. A key that only one has is no edit: another version of a library may add it."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in (key for key in new if key in old):
            yield from edits_between(old[key], new[key], (*keys, key))
    elif _is_nested(old) and _is_nested(new) and len(old) == len(new):
        for at, pair in enumerate(zip(old, new, strict=True)):
            yield from edits_between(*pair, (*keys, str(at)))
    elif old != new and json.dumps(old) != json.dumps(new):  # NaN equals nothing
        yield Edit(keys, old, new)


def _is_nested(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(each, dict) for each in value)


def is_made_anew(edit: Edit) -> bool:
    """Whether it looks like an id or a clock reading, which differs at each start with nobody editing it."""
    old, new = edit.old, edit.new
    if _NAMED_AS_MADE.search(edit.keys[-1]):
        return True
    if type(old) is type(new) in (int, float):
        return min(_significant_digits(old), _significant_digits(new)) > _MOST_TYPED_DIGITS
    if not (isinstance(old, str) and isinstance(new, str) and len(old) == len(new)):
        return False
    differing = [one + other for one, other in zip(old, new, strict=True) if one != other]
    is_random = len(differing) > 4 and re.search(r"[0-9]", "".join(differing)) is not None
    return is_random or sum(map(str.isdigit, new)) > _MOST_TYPED_DIGITS


def _significant_digits(number: float) -> int:
    return len(f"{number:.11e}".partition("e")[0].strip("-0").replace(".", ""))


def describe_edit(edit: Edit) -> str:
    """For a setting of an optimizer or a scheduler."""
    name = next(key for key in reversed(edit.keys) if not key.isdecimal()).lstrip("_")
    if name.startswith("code (") or _is_nested(edit.old) or _is_nested(edit.new):
        return f"{name.partition(' ')[0]} changed"
    return f"{name} {edit.old!r:.60} -> {edit.new!r:.60}"
