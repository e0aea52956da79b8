"""One variable that a loop keeps from pass to pass, and whether it is saved unasked or must be named."""

import collections
import contextlib
import dataclasses
import functools
import io
import itertools
import weakref
from collections.abc import Container, Hashable, Iterator
from enum import IntEnum, auto
from typing import Any

import numpy as np

from stepkeeper._data import is_generator
from stepkeeper._frameworks import adapters, array_adapter, stateful
from stepkeeper._loop._caller import UNBOUND, Loop, Use, Variable
from stepkeeper.checkpoint import contents_of, glance_at, is_loader, is_simulation, is_storable, walk

from ._findings import PICKLED_IMPORT, Finding, Remedy

# What these hold is for display.
_OUTPUT_PACKAGES = frozenset({"logging", "matplotlib", "rich", "tqdm"})
_CONTAINERS = (list, dict, set, collections.deque, bytearray)
_FEW_WATCHED = 16


class Role(IntEnum):
    """In the order of how much a loop depends on the variable."""

    LISTED = auto()  # it holds an entry of the state, and that is all
    DERIVED = auto()  # worked out above the batch loop, from what training changes
    LEFTOVER = auto()  # bound in the loop, and read where a resume may come before it is bound again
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
    keeps_graph: bool = False  # a backward pass has gone through what it held after an earlier step
    had_object: bool = False  # with a state of its own, which a restart builds too
    derived_from: set[str] = dataclasses.field(default_factory=set)
    follows: str | None = None  # the name in the state that takes its value
    last: Any = UNBOUND  # its value when its loop ended, or when the state last took it
    _glances: tuple[int, bytes, bytes] | None = None

    @property
    def is_in_loop(self) -> bool:
        return bool(self.place)

    @property
    def is_following(self) -> bool:
        return self.follows is not None and self.use.is_bound

    @property
    def is_restored_in_place(self) -> bool:
        """The first value of one that is rebound may be shared. A derived one may be the loader's by now."""
        return self.role is Role.DERIVED or not self.use.is_assigned

    def note_first_value(self, value: Any) -> None:
        self.had_object = value is not UNBOUND and stateful(value) is not None
        self.is_changing, self._glances = self.role is Role.WATCHED and self._will_change(value), None

    def is_new_object(self, value: Any) -> bool:
        """Whether a restart would have nothing to restore `value` into."""
        return stateful(value) is not None and not self.had_object and self.role is not Role.DERIVED

    def value(self) -> Any:
        live = self.variable.get() if self.is_open or self.is_asked else UNBOUND
        return self.last if live is UNBOUND else live

    def note_baseline(self, covered: Container[Hashable]) -> None:
        """Unless it has one of the same object. A variable of the pass gets a new one in each epoch."""
        if self.role is Role.WATCHED and not (self.is_saved or self.is_changing):
            value = self.variable.get()
            if self._glances is None or self._glances[0] != id(value) or self.is_of_pass:
                self._glances = (
                    id(value),
                    glance_at(value, covered, may_wait=False),
                    glance_at(value, covered),
                )

    def has_changed(self, value: Any, covered: Container[Hashable], may_wait: bool) -> bool:
        return (
            self._glances is not None and glance_at(value, covered, may_wait) != self._glances[1 + may_wait]
        )

    def watch_graph(self, value: Any) -> None:
        """Between two steps. A checkpoint has the values of its arrays, and not their autograd graph."""
        myself = weakref.proxy(self)  # a hook's references are hidden from the garbage collector

        def note_backward() -> None:
            with contextlib.suppress(ReferenceError):
                myself.keeps_graph = True

        for _, each in itertools.islice(walk(value, _first_contents), _FEW_WATCHED):
            if adapter := array_adapter(type(each)):
                adapter.on_backward_through(each, note_backward)

    def _will_change(self, value: Any) -> bool:
        """Going by the source, so that what changes only late is named early."""
        if is_generator(value) or _is_iterator(value):
            return True
        if not self.use.is_changed or self.use.is_reset:
            return False
        if array_adapter(type(value)) or isinstance(value, _CONTAINERS):
            return True
        if is_simulation(value) or hasattr(type(value), "partial_fit"):
            return True
        if type(value).__name__ == "SGD":  # which may have no state, and shows it at once if it has
            return False
        found = None if is_loader(value) else stateful(value)
        return found is not None and (callable(value) or bool(found.get()))

    def can_be_saved_unasked(self, value: Any) -> bool:
        if self.role is Role.WATCHED and self.use.is_extended:  # it grows, and may be only a log
            return False
        is_made_in_epoch = self.is_of_pass and self.had_object
        return (holds_arrays(value) or self.use.is_put_in_state or is_made_in_epoch) and is_storable(value)

    def finding(self, value: Any, can_be_listed: bool) -> Finding:
        """It `can_be_listed` if its name is known where the state is made."""
        name, place = self.variable.name, self.place
        other = functools.partial(Finding, name, place, Remedy.OTHER)
        if not self.variable.scope.is_in_reach:
            return other(
                f"kept by {self.variable.scope.label}, where it cannot be saved. Keep it in the state"
            )
        if self.role is Role.DERIVED:
            fault = "made with a model that has moved on by the time that its epoch is resumed"
            return other(f"{fault}. Put what the model gives into a variable first, which is then saved")
        if _is_iterator(value):
            fault = "an iterator, which a resume would start over. Loop over it, or over its loader, with"
            return other(
                fault, "run.batches(loader)  # limit= ends an epoch; group= gives a step several batches"
            )
        can_be_stored = is_storable(value)
        is_choice = is_loader(value) or (callable(value) and not holds_arrays(_state_of(value)))
        if self.use.is_assigned and is_choice and not (can_be_stored and not stateful(value)):
            fault = "swapped for another, which a resume would not do again. Choose it anew each time, as in"
            return other(fault, f"{name} = second if run.epoch >= n else first")
        if can_be_stored and not stateful(value):
            return Finding(name, place, Remedy.IGNORE if self.use.is_clock else Remedy.CARRY)
        if self.role is Role.WATCHED and can_be_stored and not can_be_listed:
            return Finding(name, place, Remedy.CARRY)
        if self.role is Role.WATCHED and not self.is_of_pass:
            return Finding(name, place, Remedy.LIST if can_be_stored else Remedy.PICKLE)
        if self.role is Role.WATCHED:
            fault = (
                f"made anew for each epoch, and changed by the loop. Above the loop, paste{PICKLED_IMPORT}"
            )
            kept = f"kept_{self.variable.path[-1]}"
            return other(fault, f'{kept} = Pickled({name}); run.carry("{kept}")')
        entry = name if can_be_stored else f"Pickled({name})"
        fault = "an object that the loop makes and keeps. Make it once, above the block, and add to the state"
        return other(fault, f'"{name.removeprefix("self.")}": {entry},')


def holds_arrays(value: Any) -> bool:
    """And no object that has a state of its own."""
    inside = [each for _, each in itertools.islice(walk(value, _contents), 1000)]
    return any(array_adapter(type(each)) for each in inside) and not any(map(stateful, inside))


def is_worth_watching(value: Any) -> bool:
    """A file is not, and neither is an array that is mapped from one."""
    if any(adapter.keeps_nothing(value) for adapter in adapters()):
        return False
    package = type(value).__module__.partition(".")[0]
    is_constant = value is UNBOUND or isinstance(value, str | bytes | int | float | type | range | np.memmap)
    return not (is_constant or package in (*_OUTPUT_PACKAGES, "stepkeeper") or isinstance(value, io.IOBase))


def is_saved_unasked(value: Any) -> bool:
    return any(adapter.is_saved_unasked(value) for adapter in adapters())


def _state_of(value: Any) -> Any:
    return found.get() if (found := stateful(value)) else None


def _contents(value: Any) -> Any:
    if isinstance(value, collections.deque):
        return enumerate(itertools.islice(value, 1000))
    split = next(filter(None, (adapter.split(value) for adapter in adapters())), None)
    return split[1].items() if split else itertools.islice(contents_of(value), 1000)


def _first_contents(value: Any) -> Any:
    return itertools.islice(contents_of(value), _FEW_WATCHED)


def _is_iterator(value: Any) -> bool:
    return isinstance(value, Iterator) and not isinstance(value, Loop) and stateful(value) is None
