"""What a stretch of the user's code does with each variable."""

import dataclasses
from collections.abc import Hashable
from enum import Enum, auto
from typing import Any

from ._scopes import Variable


class Part(Enum):
    """Of an epoch."""

    ABOVE = auto()  # the batch loop
    LOADER = auto()  # the argument of `run.batches`
    REST = auto()


@dataclasses.dataclass(eq=False)
class Use:
    variable: Variable
    is_read_first: bool = False  # before it is surely bound, so its value comes from the pass before
    is_read_after: bool = False  # the loop
    is_bound: bool = False
    is_assigned: bool = False  # bound to another object, which `+=` does not do to an array
    is_changed: bool = False  # in place, going by the name of a method, or by `x[i] = ...`
    is_extended: bool = False
    is_reset: bool = False
    is_clock: bool = False
    read_in: set[Part] = dataclasses.field(default_factory=set)
    bound_in: set[Part] = dataclasses.field(default_factory=set)
    sources: set["Use"] = dataclasses.field(default_factory=set)  # what was read to work out its value
    operands: set["Use"] = dataclasses.field(default_factory=set)  # those among them in the expression itself


@dataclasses.dataclass
class Uses:
    by_identity: dict[Hashable, Use] = dataclasses.field(default_factory=dict)
    read_above: list[Any] = dataclasses.field(default_factory=list)  # the values, with the loader's
    keys_above: set[str] = dataclasses.field(default_factory=set)  # of the state, in `state["key"]`
    assigned_keys: set[str] = dataclasses.field(default_factory=set)
    attributes: set[str] = dataclasses.field(default_factory=set)  # every one that is mentioned
    has_pass: bool = False  # of `run.batches` or `run.steps`

    @property
    def zeroes_gradients(self) -> bool:
        zeroes = any(name == "grad" or "zero_" in name for name in self.attributes)
        return zeroes or "backward" not in self.attributes

    def of(self, variable: Variable) -> Use:
        identity = variable.identity()
        if identity not in self.by_identity:
            self.by_identity[identity] = Use(variable)
        return self.by_identity[identity]

    def spread_clocks(self) -> None:
        uses = self.by_identity.values()
        while found := [
            use for use in uses if not use.is_clock and any(each.is_clock for each in use.operands)
        ]:
            for use in found:
                use.is_clock = True
