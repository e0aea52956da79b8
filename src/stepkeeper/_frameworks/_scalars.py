"""Logged values: copied on the training thread without waiting for a device, and read later on another."""

import numbers
from typing import Any, SupportsFloat

import numpy as np

from ._registry import adapter, array_adapter

Number = float | int


class Pending:
    """A private copy of a value that a device may still be computing."""

    __slots__ = ("_copy",)

    def __init__(self, copy: Any) -> None:
        self._copy = copy

    def read(self) -> Number:
        """Wait for the value. Any thread may call this, and more than once."""
        return plain_number(self._copy.item())

    def __float__(self) -> float:
        return float(self.read())


class NotAScalarError(Exception):
    """Says what the value is instead."""


def plain_number(value: Any) -> Number:
    if type(value) is float:
        return value
    if isinstance(value, int):
        # Readers of JSON lose or refuse longer ones.
        return int(value) if -(2**63) <= value < 2**63 else float(value)
    if isinstance(value, numbers.Real) or (hasattr(value, "__float__") and not np.iscomplexobj(value)):
        return float(value)
    raise NotAScalarError(f"{value!r:.80}")


def capture_scalar(name: str, value: Any) -> SupportsFloat:
    """The metric `name` as it is now, with no tie to its memory or to an autograd graph."""
    try:
        if library := array_adapter(type(value)):
            return library.capture_scalar(value)
        if hasattr(value, "__array__"):
            return adapter("numpy").capture_scalar(np.asarray(value))
        return plain_number(value)
    except NotAScalarError as error:
        wanted = "a real number, or an array or tensor that holds one"
        raise TypeError(f"the metric {name!r} must be {wanted}; got {error}") from None
