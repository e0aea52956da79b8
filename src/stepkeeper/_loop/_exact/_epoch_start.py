"""The code above the batch loop, which runs again when its epoch is resumed.

It must see what it saw the first time, and must not change the state twice. So what it reads is copied when
an epoch starts. A resume goes back to that copy for it, and then forward to the checkpoint again.
"""

import math
from collections.abc import Callable, Collection, MutableMapping
from typing import Any, NamedTuple, TypedDict

from stepkeeper._data import is_generator
from stepkeeper._frameworks import stateful
from stepkeeper._loop._caller import UNBOUND, Part
from stepkeeper.checkpoint import (
    Frozen,
    UnstorableError,
    encode_apart,
    freeze,
    glance_at,
    is_loader,
    nbytes_in,
    thaw,
)

from ._tracked import Role, Tracked
from ._variables import Variables

# Of a value that is larger, the copy has only the plain values and the arrays with few elements.
MOST_BYTES = 16 << 20
_FEW_ELEMENTS = 16


class Copy(TypedDict):
    value: Frozen
    is_whole: bool


class EpochStartState(TypedDict):
    entries: dict[str, Copy]
    variables: dict[str, Copy]


class _Held(NamedTuple):
    """An entry of the state as the checkpoint has it."""

    frozen: Frozen
    live: Any
    glance: bytes


class EpochStart:
    def __init__(self, state: MutableMapping[str, Any], variables: Variables) -> None:
        self._state, self._variables = state, variables
        self.saved = EpochStartState(entries={}, variables={})
        self._held: dict[str, _Held] = {}

    def copy(self, names: Collection[str], feeding: Callable[[Tracked], set[str]]) -> None:
        """An epoch starts, whose code above the batch loop reads these `names` of the state."""
        entries = {name: self._copy(name, self._state[name]) for name in self._movable() if name in names}
        variables = {}
        for tracked in self._variables:
            is_read = (
                tracked.use.read_in - {Part.REST} and tracked.use.is_read_first and not tracked.is_of_pass
            )
            if is_read and tracked.is_saved and tracked.is_open and (value := tracked.value()) is not UNBOUND:
                variables[tracked.variable.key] = self._copy(tracked.variable.name, value)
        self.saved = EpochStartState(entries=_made(entries), variables=_made(variables))
        too_large = {name for name, each in self.saved["entries"].items() if not each["is_whole"]}
        for tracked in self._variables:
            if tracked.role is Role.DERIVED and not tracked.is_asked:
                tracked.is_saved = bool(too_large and too_large & feeding(tracked))

    def go_back(self, saved: EpochStartState, may_change_state: bool) -> None:
        self.saved = saved
        for name in self._movable() if may_change_state else ():
            value = self._state[name]
            self._held[name] = _Held(freeze(encode_apart(name, value, self._state)), value, _glance(value))
        for name in self._held.keys() & saved["entries"].keys():
            self._put(name, saved["entries"][name]["value"])
        for key in self._variables.tracked.keys() & saved["variables"].keys():
            tracked = self._variables.tracked[key]
            self._variables.assign(tracked, saved["variables"][key]["value"], not tracked.use.is_assigned)

    def go_forward(self, is_loader_open: bool) -> None:
        """What went back whole stays there until the loader is open, which may change it once more."""
        self._variables.update_state()
        for name, held in list(self._held.items()):
            copy = self.saved["entries"].get(name)
            if is_loader_open or not (copy and copy["is_whole"]):
                value = self._state.get(name)
                if copy or value is not held.live or _glance(value) != held.glance:
                    self._put(name, held.frozen)
                    self._held[name] = held._replace(
                        live=self._state[name], glance=_glance(self._state[name])
                    )
                if copy or is_loader_open:
                    del self._held[name]
        for tracked in self._variables:
            copy = self.saved["variables"].get(tracked.variable.key)
            if (tracked.is_open or tracked.is_asked) and (is_loader_open or not (copy and copy["is_whole"])):
                self._variables.restore(tracked)

    def end(self) -> None:
        self.saved = EpochStartState(entries={}, variables={})

    def close(self) -> None:
        self._state, self._held = {}, {}

    def _movable(self) -> list[str]:
        """Generators and loaders are moved with the place in the data."""
        items = self._state.items()
        return [
            name for name, each in items if not (is_generator(each) or (is_loader(each) and stateful(each)))
        ]

    def _copy(self, name: str, value: Any) -> Copy | None:
        try:
            entry = encode_apart(name, value, self._state)
        except UnstorableError:
            return None  # the next save says so
        is_whole = nbytes_in(entry) <= MOST_BYTES
        return Copy(value=freeze(entry, math.inf if is_whole else _FEW_ELEMENTS), is_whole=is_whole)

    def _put(self, name: str, frozen: Frozen) -> None:
        followers = [each for each in self._variables if each.follows == name and each.use.is_bound]
        live = self._state.get(name)
        # Another object may be one that the program starts every epoch from, and must not be written to.
        in_place = live is self._held[name].live and not any(each.use.is_assigned for each in followers)
        self._state[name] = value = thaw(frozen, name, live, self._state, in_place)
        for tracked in followers:
            tracked.last = value
            tracked.variable.set(value)


def _made(copies: dict[str, Copy | None]) -> dict[str, Copy]:
    return {name: each for name, each in copies.items() if each}


def _glance(value: Any) -> bytes:
    # A model's state has more than its arrays, but all of that is put back as its hidden state.
    return glance_at(value, most=math.inf)
