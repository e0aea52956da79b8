"""Logged values: copied on the training thread without waiting for a device, and read later on another."""

import numbers
from typing import Any

import numpy as np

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


Captured = Number | Pending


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
