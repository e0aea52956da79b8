"""The plain values of a state as the program builds them, and how two such records differ."""

import decimal
import enum
import itertools
import json
import math
import os
import re
import sys
from collections.abc import Container, Iterator, Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from stepkeeper._data import is_generator
from stepkeeper._frameworks import Edit, array_adapter, capture_scalar, parts_of, stateful
from stepkeeper.checkpoint import PLAIN_TYPES, contents_of, is_loader, is_record

# Longer containers, and what lies past this many values, are data and not settings.
_LONGEST, _MOST_VALUES, _DEEPEST = 500, 5000, 12
_MOST_BYTES = 1500  # of one value

_NAMED_AS_MADE = re.compile(
    r"id|(.*_)?((run|job|wandb|trial|tracker|experiment)_?id|uuid|pid|host|hostname|port|timestamp)",
    re.IGNORECASE,
)
# Nobody types more significant digits than these.
_MOST_TYPED_DIGITS = {int: 6, float: 6, str: 5}


def outline(value: Any, skipped: Container[int] = ()) -> Any:
    """`value` as JSON would give it back, with None for whatever is no setting or has an id in `skipped`."""
    count = itertools.count()

    def of(value: Any, depth: int) -> Any:
        if array_adapter(type(value)):
            return _number_in(value) if value.shape == () and next(count) < _MOST_VALUES else None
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
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return {name: of(each, depth + 1) for name, each in zip(value._fields, value, strict=True)}
        if isinstance(value, list | tuple):
            return [of(each, depth + 1) for _, each in items]
        if isinstance(value, Mapping) or is_record(type(value)):
            return {str(key): of(each, depth + 1) for key, each in items}
        return None

    return of(value, 0)


def _number_in(array: Any) -> float | None:
    """As it was typed, such as a hyperparameter that optax keeps in its state."""
    try:
        number = float(capture_scalar("", array))
    except Exception:  # it is no number, as a random key is not
        return None
    with np.errstate(over="ignore"):
        single = np.float32(number)
    return float(str(single)) if single.item() == number else number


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


def is_scheduler_argument(edit: Edit) -> bool:
    """Of an edit to a tuner's settings. An optimizer's has a group's number too, or is Keras's rate."""
    keys = _keys_in_innermost_scheduler(edit)
    return len(keys) == 1 and keys[0] != "learning_rate"


def is_read_by_function(edit: Edit) -> bool:
    """Of an edit to a tuner's settings: one such as ("scheduler", "lr_lambdas", "0", "warmup_steps")."""
    return len(_keys_in_innermost_scheduler(edit)) > 2


def _keys_in_innermost_scheduler(edit: Edit) -> tuple[str, ...]:
    """Without the object's path, and without the way to a part of a SequentialLR or the like."""
    keys = edit.keys[1:]
    while len(keys) > 2 and keys[0] == "_schedulers":
        keys = keys[2:]
    return keys


def is_made_anew(edit: Edit) -> bool:
    """Whether it looks like an id, a clock reading or a draw, which differ at each start with no edit."""
    old, new = edit.old, edit.new
    if _NAMED_AS_MADE.fullmatch(edit.keys[-1]):
        return True
    if type(old) is type(new) in (int, float):
        is_long = min(map(_significant_digits, (old, new))) > _MOST_TYPED_DIGITS[type(old)]
        ratio = float(decimal.Decimal(new) / decimal.Decimal(old)) if is_long else 1
        return not (_is_simple_fraction(ratio) or _is_simple_fraction(ratio * ratio))
    if not (isinstance(old, str) and isinstance(new, str) and len(old) == len(new)):
        return False
    differing = [one + other for one, other in zip(old, new, strict=True) if one != other]
    is_random = len(differing) > 4 and re.search(r"[0-9]", "".join(differing)) is not None
    return is_random or sum(map(str.isdigit, new)) > _MOST_TYPED_DIGITS[str]


def _significant_digits(number: float) -> int:
    if not decimal.Decimal(number).is_finite():
        return 0
    return len(f"{decimal.Decimal(number):.13e}".partition("e")[0].strip("-0").replace(".", ""))


def _is_simple_fraction(ratio: float) -> bool:
    """A number that is worked out from a typed one, such as the batch size or its root, changes by one."""
    return 1e-9 < abs(ratio) < 1e9 and math.isclose(
        ratio, Fraction(ratio).limit_denominator(1000), rel_tol=1e-13
    )


def value_at(root: Any, keys: tuple[str, ...]) -> Any:
    """Through dicts and records. Raises LookupError or AttributeError."""
    for key in keys:
        root = root[key] if isinstance(root, Mapping) else getattr(root, key)
    return root


def describe_edit(edit: Edit) -> str:
    """For a setting of an optimizer or a scheduler."""
    name = next(key for key in reversed(edit.keys) if not key.isdecimal()).lstrip("_")
    if name.startswith("code (") or _is_nested(edit.old) or _is_nested(edit.new):
        return f"{name.partition(' ')[0]} changed"
    return f"{name} {edit.old!r:.60} -> {edit.new!r:.60}"
