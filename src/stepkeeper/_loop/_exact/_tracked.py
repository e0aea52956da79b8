"""One variable that a loop keeps from pass to pass, and whether it is saved unasked or must be named."""

import collections
import dataclasses
import io
import itertools
from collections.abc import Container, Hashable, Iterator
from enum import Enum, auto
from typing import Any

from stepkeeper._data import is_generator
from stepkeeper._frameworks import adapters, array_adapter, stateful
from stepkeeper._loop._caller import UNBOUND, ClosureScope, Loop, Use, Variable
from stepkeeper.checkpoint import contents_of, glance_at, is_loader, is_simulation, is_storable, walk

from ._findings import Finding, Remedy

# What these hold is for display.
_OUTPUT_PACKAGES = frozenset({"logging", "matplotlib", "rich", "tqdm"})
_CONTAINERS = (list, dict, set, collections.deque, bytearray)


class Role(Enum):
    LISTED = (
        auto()
    )  # it held an entry of the state when the run was entered, and no loop is known to rebind it
    DERIVED = auto()  # worked out from the state above the batch loop
    LEFTOVER = (
        auto()
    )  # bound in the loop, and read only by code that a resume may reach before it is bound again
    WATCHED = auto()  # not rebound, but what it holds may be changed
    CARRIED = auto()  # rebound, and read in the next pass


@dataclasses.dataclass(eq=False)
class Tracked:
    variable: Variable
    role: Role
    use: Use
    place: str = ""  # of its loop
    is_of_pass: bool = False  # it matters only within an epoch
    is_open: bool = False  # its loop is
    is_saved: bool = False
    is_asked: bool = False  # by `run.carry`
    is_named: bool = False
    is_changing: bool = False  # for one that is watched
    is_mirrored: bool = False  # the loop assigns to the entry of the same name
    follows: str | None = None  # the name in the state that takes its value
    last: Any = UNBOUND  # its value when its loop ended, or when the state last took it
    _glances: tuple[int, bytes, bytes] | None = None

    @property
    def has_baseline(self) -> bool:
        return self._glances is not None

    def value(self) -> Any:
        live = self.variable.get() if self.is_open or self.is_asked else UNBOUND
        return self.last if live is UNBOUND else live

    def note_baseline(self, value: Any, covered: Container[Hashable]) -> None:
        self._glances = id(value), glance_at(value, covered, may_wait=False), glance_at(value, covered)

    def has_changed(self, value: Any, covered: Container[Hashable], may_wait: bool) -> bool:
        if self._glances is None or (self._glances[0] != id(value) and self.is_of_pass):
            self.note_baseline(value, covered)  # made anew for each epoch
            return False
        return glance_at(value, covered, may_wait) != self._glances[1 + may_wait]

    def will_change(self, value: Any) -> bool:
        """Going by the source, so that what changes only late is named early."""
        if is_generator(value) or _is_iterator(value):
            return True
        if not self.use.is_changed or self.use.is_reset:
            return False
        if array_adapter(type(value)) or isinstance(value, _CONTAINERS):
            return True
        if is_simulation(value) or hasattr(type(value), "partial_fit"):
            return True
        # An optimizer may have no state, and shows it at once if it has.
        found = None if is_loader(value) or hasattr(value, "param_groups") else stateful(value)
        return found is not None and (callable(value) or bool(found.get()))

    def can_be_saved_unasked(self, value: Any) -> bool:
        is_growing = self.use.is_extended and self.role is Role.WATCHED
        return holds_arrays(value) and not is_growing and is_storable(value)

    def finding(self, value: Any) -> Finding:
        name, place = self.variable.name, self.place
        if isinstance(self.variable.scope, ClosureScope):
            fault = f"kept by {self.variable.scope.label}, where it cannot be saved. Keep it in the state"
            return Finding(name, place, Remedy.OTHER, fault)
        if _is_iterator(value):
            fault = "an iterator, which a resume would start over. Make it the loop"
            return Finding(name, place, Remedy.OTHER, fault, f"for batch in run.batches({name}, limit=n):")
        if not is_storable(value):
            return Finding(name, place, Remedy.PICKLE)
        if stateful(value) and self.role is Role.WATCHED and not self.is_of_pass:
            return Finding(name, place, Remedy.LIST)
        return Finding(name, place, Remedy.IGNORE if self.use.is_clock else Remedy.CARRY)


def holds_arrays(value: Any) -> bool:
    """And no object that has a state of its own."""
    inside = [each for _, each in itertools.islice(walk(value, _contents), 1000)]
    return any(array_adapter(type(each)) for each in inside) and not any(map(stateful, inside))


def is_worth_watching(value: Any) -> bool:
    package = type(value).__module__.partition(".")[0]
    is_constant = value is UNBOUND or isinstance(value, str | bytes | int | float | type | range)
    return not (is_constant or package in (*_OUTPUT_PACKAGES, "stepkeeper") or isinstance(value, io.IOBase))


def is_saved_unasked(value: Any) -> bool:
    return any(adapter.is_saved_unasked(value) for adapter in adapters())


def _contents(value: Any) -> Any:
    if isinstance(value, collections.deque):
        return enumerate(itertools.islice(value, 1000))
    split = next(filter(None, (adapter.split(value) for adapter in adapters())), None)
    return split[1].items() if split else itertools.islice(contents_of(value), 1000)


def _is_iterator(value: Any) -> bool:
    return isinstance(value, Iterator) and not isinstance(value, Loop) and stateful(value) is None
