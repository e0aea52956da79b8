"""The code above the batch loop, which runs again when its epoch is resumed.

It must see what it saw the first time, and must not change the state twice. So what it reads is copied when
an epoch starts. A resume goes back to that copy for it, and then forward to the checkpoint again.
"""

import math
from collections.abc import Collection, MutableMapping
from typing import Any, NamedTuple, TypedDict

from stepkeeper._data import is_generator
from stepkeeper._frameworks import stateful
from stepkeeper._loop._caller import UNBOUND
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

from ._roles import STEP
from ._variables import Variables

# Of a value that is larger, the copy has only the plain values and the arrays with few elements.
MOST_BYTES = 16 << 20
_FEW_ELEMENTS = 16


class Copy(TypedDict):
    value: Frozen | None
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
        self._too_large: set[str] = set()

    def copy(self, names: Collection[str]) -> None:
        """An epoch starts, whose code above the batch loop reads these `names` of the state."""
        entries = {name: self._copy(name, self._state[name]) for name in self._movable(names)}
        variables = {}
        for tracked in self._variables:
            is_read = tracked.use.is_used_above and tracked.use.is_read_first and not tracked.is_of_pass
            value = tracked.value() if is_read and tracked.is_saved and tracked.is_open else UNBOUND
            if value is not UNBOUND and not tracked.is_new_object(value):
                variables[tracked.variable.key] = self._copy(tracked.variable.name, value)
        self.saved = EpochStartState(entries=entries, variables=variables)

    def save_derived(self) -> None:
        """Have the variables saved that the code above the batch loop could not work out again."""
        copies = self.saved["entries"] | self.saved["variables"]
        moving = {STEP, *(name for name, each in copies.items() if not each["is_whole"])}
        for tracked in self._variables:
            if not tracked.derived_from.isdisjoint(moving):
                tracked.is_saved = True

    def hold(self, names: Collection[str]) -> None:
        """Note these entries as the checkpoint has them, before code runs that has run before."""
        for name in self._movable(names):
            value = self._state[name]
            self._held[name] = _Held(freeze(encode_apart(name, value, self._state)), value, _glance(value))

    def put_back(self) -> None:
        """Undo what the code between two loops has changed a second time."""
        for name, held in self._held.items():
            if self._state.get(name) is not held.live or _glance(self._state[name]) != held.glance:
                self._put(name, held.frozen, in_place=False)
        self._held = {}

    def go_back(self, changeable: Collection[str]) -> None:
        """`changeable` are the names of the state that the code above the batch loop may change."""
        saved = self.saved
        self.hold({*changeable, *saved["entries"]})
        for name, copy in saved["entries"].items():
            if name in self._held and copy["value"]:
                self._put(name, copy["value"], in_place=False)
        for key, copy in saved["variables"].items():
            if (tracked := self._variables.tracked.get(key)) and copy["value"]:
                self._variables.assign(tracked, copy["value"], tracked.is_restored_in_place)

    def go_forward(self, is_loader_open: bool) -> None:
        """What went back whole stays there until the loader is open, which may change it once more.

        The rest goes forward before that, and in place, since the loader may hold it by now.
        """
        self._variables.update_state()
        for name, held in list(self._held.items()):
            copy, value = self.saved["entries"].get(name), self._state.get(name)
            is_partial = copy is not None and not copy["is_whole"]
            if is_partial != is_loader_open:
                if copy or value is not held.live or _glance(value) != held.glance:
                    self._put(name, held.frozen, in_place=is_partial)
                del self._held[name]
        for tracked in self._variables:
            copy = self.saved["variables"].get(tracked.variable.key)
            is_partial = copy is not None and not copy["is_whole"]
            if (tracked.is_open or tracked.is_asked) and (is_loader_open != is_partial or not copy):
                self._variables.restore(tracked, in_place=is_partial)

    def end(self) -> None:
        self.saved = EpochStartState(entries={}, variables={})

    def close(self) -> None:
        self._state, self._held = {}, {}

    def _movable(self, names: Collection[str]) -> list[str]:
        """Generators and loaders are moved with the place in the data."""
        items = [(name, each) for name, each in self._state.items() if name in names]
        return [
            name for name, each in items if not (is_generator(each) or (is_loader(each) and stateful(each)))
        ]

    def _copy(self, name: str, value: Any) -> Copy:
        if name in self._too_large:
            return Copy(value=None, is_whole=False)
        try:
            entry = encode_apart(name, value, self._state)
        except UnstorableError:
            return Copy(value=None, is_whole=False)  # the next save says so
        # By the whole arrays, since all ranks must store their shards of one, or none.
        wholes = [leaf._replace(shape=leaf.shard.whole) if leaf.shard else leaf for leaf in entry.leaves]
        if nbytes_in(entry._replace(leaves=wholes)) <= MOST_BYTES:
            return Copy(value=freeze(entry), is_whole=True)
        # A pickle or a long list cannot be copied in part.
        if nbytes_in(entry._replace(leaves=[each for each in entry.leaves if each.is_packed])) > MOST_BYTES:
            self._too_large.add(name)
        return Copy(value=None if name in self._too_large else freeze(entry, _FEW_ELEMENTS), is_whole=False)

    def _put(self, name: str, frozen: Frozen, in_place: bool) -> None:
        followers = [each for each in self._variables if each.is_following and each.follows == name]
        live = self._state.get(name)
        # Another object may be one that the program starts every epoch from, and must not be written to.
        is_own = live is self._held[name].live and all(each.is_restored_in_place for each in followers)
        self._variables.set_entry(name, thaw(frozen, name, live, self._state, in_place or is_own))


def _glance(value: Any) -> bytes:
    # A model's state has more than its arrays, but all of that is put back as its hidden state.
    return glance_at(value, most=math.inf)
