"""The one reading of a count that a user gives: steps, epochs, ranks or records."""

import operator
from typing import Any

LARGEST_COUNT = 2**63 - 1


class NotAWholeNumberError(TypeError, ValueError):
    """2.5 steps is as much the wrong value as the wrong type, and callers catch either."""


def whole_number(value: Any, name: str, least: int, hint: str = "") -> int:
    """`value` as an int of `least` or more. `name` and `hint` go into the error for anything else."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise NotAWholeNumberError(f"{name} must be a whole number{hint}; got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be {least} or more{hint}; got {value!r}")
    return operator.index(value)
