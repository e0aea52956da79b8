"""What a stretch of the user's code does with each variable."""

import dataclasses
from collections.abc import Container, Hashable
from enum import Enum, auto
from typing import Any

from ._scopes import Scope, Variable


class Part(Enum):
    """Of an epoch."""

    ABOVE = auto()  # the batch loop
    LOADER = auto()  # the argument of `run.batches`
    REST = auto()


@dataclasses.dataclass(eq=False)
class Use:
    variable: Variable
    key: str | None = None  # for an entry of the state, which stands in for a variable
    is_read_first: bool = False  # before it is surely bound, so its value comes from the pass before
    is_read_after: bool = False  # the loop
    is_read_below: bool = False  # first, by the loop's own code from the batch loop on
    is_read_unseen: bool = False  # perhaps, by code that is not followed
    is_bound: bool = False
    is_always_bound: bool = False  # in every pass
    is_assigned: bool = False  # bound to another object, which `+=` does not do to an array
    is_changed: bool = False  # in place, going by the name of a method, or by `x[i] = ...`
    is_extended: bool = False
    is_reset: bool = False
    ends_as_it_began: bool = False  # each pass last assigns it the literal that it holds now
    is_only_overwritten: bool | None = None  # each pass sets the same keys first; None until that shows
    is_put_in_state: bool = False
    is_clock: bool = False
    is_copy: bool = False
    is_handle: bool = False  # of a hook, which belongs to this process
    read_in: set[Part] = dataclasses.field(default_factory=set)
    bound_in: set[Part] = dataclasses.field(default_factory=set)
    sources: set[Use] = dataclasses.field(default_factory=set)  # what was read to work out its value
    operands: set[Use] = dataclasses.field(default_factory=set)  # those among them in the expression itself

    @property
    def is_used_above(self) -> bool:
        return bool((self.read_in | self.bound_in) - {Part.REST})

    def note_value(self, sources: set[Use], operands: set[Use], is_clock: bool, is_copy: bool) -> None:
        self.sources |= sources
        self.operands |= operands
        self.is_clock, self.is_copy = self.is_clock or is_clock, self.is_copy or is_copy

    def all_sources(self) -> set[Use]:
        found: set[Use] = set()
        pending = [self]
        while pending:
            new = pending.pop().sources - found
            found |= new
            pending += new
        return found


_NO_VARIABLE = Variable(Scope("", {}), ("",))


class Uses:
    def __init__(self) -> None:
        self.by_identity: dict[Hashable, Use] = {}
        self.step = Use(_NO_VARIABLE)  # stands for `run.step` among the sources
        self.read_above: list[Any] = []  # the values, with the loader's
        # Of the state, as in `state["key"]`:
        self.keys_above: set[str] = set()
        self.read_keys: set[str] = set()  # other than by jobs
        self.assigned_keys: set[str] = set()
        self.attributes: set[str] = set()  # every one that is mentioned
        # The last name of each call that is given no `generator=`, and the module or object that it is of.
        self.called: list[tuple[str, Variable]] = []
        self.has_pass = False  # of `run.batches` or `run.steps`
        self.reads_old_gradients = False  # which an earlier step's backward pass has left

    @property
    def zeroes_gradients(self) -> bool:
        """Whether it does so before it looks at those that an optimizer has used."""
        if self.reads_old_gradients and "zero_" not in self.attributes:  # `p.grad.zero_()` is no look
            return False
        zeroes = any(name == "grad" or "zero_" in name for name in self.attributes)
        return zeroes or "backward" not in self.attributes

    def of(self, variable: Variable) -> Use:
        identity = variable.identity()
        if identity not in self.by_identity:
            self.by_identity[identity] = Use(variable)
        return self.by_identity[identity]

    def of_key(self, key: str, part: Part) -> Use:
        if part is not Part.REST:
            self.keys_above.add(key)
        return Use(_NO_VARIABLE, key)

    def feeds_pass(self, use: Use) -> bool:
        """Whether it is bound only above the batch loop, and goes into what is read from there on."""
        if use.bound_in != {Part.ABOVE}:
            return False
        read_later = [each for each in self.by_identity.values() if each.read_in - {Part.ABOVE}]
        return any(
            each is use or (Part.ABOVE in each.bound_in and use in each.all_sources()) for each in read_later
        )

    def finish(self, surely_bound: Container[Hashable], may_end_early: bool) -> None:
        for identity, use in self.by_identity.items():
            use.is_always_bound = identity in surely_bound
            use.ends_as_it_began = use.ends_as_it_began and not may_end_early
        uses = self.by_identity.values()
        while found := [
            use for use in uses if not use.is_clock and any(each.is_clock for each in use.operands)
        ]:
            for use in found:
                use.is_clock = True
