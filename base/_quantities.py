"""Counts and durations: the one reading of those that a user gives, and their spelling."""

import operator
from collections.abc import Callable
from datetime import timedelta
from numbers import Real
from typing import Any

LARGEST_COUNT = 2**63 - 1

Duration = float | timedelta


class NotAWholeNumberError(TypeError, ValueError):
    """2.5 steps is as much the wrong value as the wrong type, and callers catch either."""


def whole_number(value: Any, name: str, least: int, hint: str = "") -> int:
    """`value` as an int of `least` or more. `name` and `hint` go into the error for anything else."""
    try:
        number = operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
    except TypeError:
        raise NotAWholeNumberError(f"{name} must be a whole number{hint}; got {value!r}") from None
    if number < least:
        raise ValueError(f"{name} must be {least} or more{hint}; got {value!r}")
    return number


def to_seconds(value: Duration, name: str, hint: str = "") -> float:
    """`value` in seconds. `name` and `hint` go into the error for anything else."""
    if type(value) in (int, float) and value >= 0:  # type: ignore[operator]
        return float(value)  # type: ignore[arg-type]
    if isinstance(value, bool) or not isinstance(value, Real | timedelta):
        raise TypeError(f"{name} must be a number of seconds or a timedelta{hint}; got {value!r}")
    secs = value.total_seconds() if isinstance(value, timedelta) else float(value)
    if not secs >= 0:
        raise ValueError(f"{name} must be 0 or more{hint}; got {value!r}")
    return secs


def optional[T](read: Callable[..., T], value: Any, *args: Any) -> T | None:
    """`read(value, *args)`, for an argument that may be None."""
    return None if value is None else read(value, *args)


def nanoseconds(secs: float) -> int:
    """`secs` as a whole number that clock readings can be added to; infinity becomes a century."""
    return round(min(secs, 100 * 365 * 86_400) * 1e9)


def format_secs(secs: float) -> str:
    """Three significant digits, in the largest unit that fits."""
    for unit, size in (("h", 3600), ("min", 60), ("s", 1), ("ms", 1e-3), ("us", 1e-6)):
        if secs >= size * 0.9995:
            return f"{secs / size:.3g} {unit}" if secs < 999 * size else f"{secs / size:.0f} {unit}"
    return f"{secs * 1e9:.0f} ns" if secs else "0 s"
