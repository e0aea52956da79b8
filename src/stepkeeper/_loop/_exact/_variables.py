"""The variables of the user's loops in a checkpoint: saving them, and assigning them again."""

import math
from collections.abc import Iterator, Mapping, MutableMapping
from types import FrameType
from typing import Any, NotRequired, TypedDict

from stepkeeper._base import describe, log
from stepkeeper._frameworks import stateful
from stepkeeper._loop._caller import UNBOUND, FrameScope, Scopes, Use, Variable, is_open
from stepkeeper.checkpoint import (
    PLAIN_TYPES,
    CheckpointError,
    Entry,
    Frozen,
    UnstorableError,
    encode_apart,
    thaw,
)

from ._fit import Fit
from ._tracked import Role, Tracked, holds_arrays

# Of a leftover that is an attribute or a global. It may never be read, so a large one is left out.
_MOST_ELEMENTS = 4096


class SavedVariable(TypedDict):
    value: NotRequired[Entry | Frozen]
    entry: NotRequired[str]  # or else, the name in the state that has its value
    is_reshaped: NotRequired[bool]  # that entry has other shapes than a restart builds
    is_assigned: bool  # the loop binds it to new objects, so its old one must not be written to
    is_open: bool


def rebuilt_names(saved: Mapping[str, SavedVariable]) -> dict[str, bool]:
    """The names in the state that are not restored in place, and whether each must still fit."""
    followers = [each for each in saved.values() if "is_reshaped" in each and each["is_assigned"]]
    return {each["entry"]: not each["is_reshaped"] for each in followers}


class Variables:
    """Made before the state is restored, to see which variables hold its entries."""

    def __init__(self, state: MutableMapping[str, Any], fit: Fit, entering: FrameType) -> None:
        self.scopes, self._state, self._fit = Scopes(), state, fit
        self.tracked: dict[str, Tracked] = {}
        self.pending: dict[str, SavedVariable] = {}  # until training is back at the checkpoint
        self._restored: set[str] = set()
        for variable in self._variables_of(entering):
            self.follow_if_listed(Tracked(variable, Role.LISTED, Use(variable), is_open=True))

    def __iter__(self) -> Iterator[Tracked]:
        return iter(list(self.tracked.values()))

    def find(self, variable: Variable) -> Tracked | None:
        identity = variable.identity()
        same = (each for each in self.tracked.values() if each.variable.identity() == identity)
        return self.tracked.get(variable.key) or (next(same, None) if variable.owner else None)

    def follow_if_listed(self, tracked: Tracked) -> None:
        value, own_name = tracked.variable.get(), tracked.variable.path[-1]
        names = [name for name, entry in self._state.items() if entry is value]
        if own_name not in names:
            # Equal numbers may be one object by chance.
            is_taken = any(each.follows in names and each.role is not Role.LISTED for each in self)
            names = (
                []
                if is_taken or type(value) in PLAIN_TYPES or (isinstance(value, tuple) and not value)
                else names
            )
        if names:
            tracked.follows, tracked.last = own_name if own_name in names else names[0], value
            self.tracked[tracked.variable.key] = tracked

    def resume(self, saved: Mapping[str, SavedVariable]) -> None:
        self.pending = dict(saved)
        for tracked in self:
            if "is_reshaped" in self.pending.get(tracked.variable.key, ()):
                self.restore(tracked)
        self._restored.clear()  # the code above the loop may rebind them again

    def carry(self, frame: FrameType, name: str, restores: bool) -> None:
        root, *attributes = name.split(".")
        variable = Variable(self.scopes.variable(frame, root).scope, (root, *attributes))
        if (value := variable.get()) is UNBOUND:
            raise NameError(
                f"run.carry({name!r}): there is no such variable here; give it its first value above"
            )
        if is_open(value, ()) and not hasattr(type(value), "__dataclass_fields__"):
            for attribute, each in list(getattr(value, "__dict__", {}).items()):
                if not callable(each) or stateful(each):
                    self.carry(frame, f"{name}.{attribute}", restores)
            return
        tracked = self.find(variable) or Tracked(variable, Role.CARRIED, Use(variable, is_assigned=True))
        if not tracked.is_asked:
            self._encoded(tracked, value)  # refuse now what no checkpoint could hold
        tracked.is_asked = tracked.is_saved = True
        tracked.role = Role.CARRIED if tracked.role is Role.LISTED else tracked.role
        self.tracked[tracked.variable.key] = tracked
        if restores and tracked.variable.key not in self._restored:
            self.restore(tracked)

    def restore_for_loop(self, is_first: bool) -> None:
        """What ran between two loops has run again, so a variable of the open one is assigned once more."""
        for tracked in self:
            key, is_ours = tracked.variable.key, tracked.is_open or tracked.is_asked
            if key not in self.pending or not is_ours or tracked.role is Role.DERIVED:
                continue
            if key not in self._restored or (self.pending[key]["is_open"] and not is_first):
                self.restore(tracked)

    def restore(self, tracked: Tracked) -> None:
        key = tracked.variable.key
        if (saved := self.pending.get(key)) is None:
            return
        self._restored.add(key)
        if "value" in saved:
            tracked.is_saved = True
            self.assign(tracked, saved["value"], in_place=not saved["is_assigned"])
        elif saved["entry"] in self._state:
            tracked.last = self._state[saved["entry"]]
            tracked.follows = saved["entry"] if "is_reshaped" in saved else None
            tracked.variable.set(tracked.last)

    def assign(self, tracked: Tracked, frozen: Entry | Frozen, in_place: bool) -> None:
        assert isinstance(frozen, Frozen)
        live = tracked.variable.get()
        try:
            value = thaw(
                frozen, tracked.variable.name, None if live is UNBOUND else live, self._state, in_place
            )
        except CheckpointError as error:
            if tracked.is_asked:
                raise
            log.warning(f"{tracked.variable.name} cannot be restored: {describe(error):.500}")
        else:
            if value is not live:
                tracked.variable.set(value)

    def forget_checkpoint(self) -> None:
        """Training is back where it was."""
        self.pending = {}

    def update_state(self) -> None:
        """Have each name in the state take the value of the variable that follows it."""
        for tracked in self.tracked.values():
            if tracked.follows is None or not tracked.is_open or not tracked.use.is_bound:
                continue
            if self._state.get(tracked.follows) is not tracked.last:
                tracked.follows = None  # the program assigns that name itself
            elif (value := tracked.variable.get()) is not UNBOUND:
                self._state[tracked.follows] = tracked.last = value

    def follow_unread(self) -> None:
        """For a loop that cannot be read. A number that looks like an entry may be something else."""
        for tracked in self:
            if tracked.role is Role.LISTED and tracked.variable.path[-1] == tracked.follows:
                tracked.use.is_bound = tracked.use.is_assigned = holds_arrays(tracked.last)

    def entry_holding(self, tracked: Tracked, value: Any) -> str | None:
        """The name under which the program itself has put `value` into the state."""
        if type(value) in PLAIN_TYPES:
            name = tracked.variable.path[-1]
            return name if self._state.get(name, UNBOUND) is value else None
        return next((name for name, entry in self._state.items() if entry is value), None)

    def saved(self) -> dict[str, SavedVariable]:
        found = {key: each for key, each in self.pending.items() if key not in self._restored}
        for key, tracked in self.tracked.items():
            if key not in found and (saved := self._saved(tracked)):
                found[key] = saved
        return found

    def note_last_values(self) -> None:
        """A loop is being left, and its function may return."""
        self.update_state()
        for tracked in self:
            is_saved = tracked.is_saved and (tracked.is_open or tracked.is_asked)
            if is_saved and tracked.follows is None and (value := tracked.variable.get()) is not UNBOUND:
                tracked.last = value

    def close(self) -> None:
        self.tracked, self.pending, self.scopes, self._state = {}, {}, Scopes(), {}

    def _saved(self, tracked: Tracked) -> SavedVariable | None:
        saved = SavedVariable(
            is_assigned=tracked.use.is_assigned, is_open=tracked.is_open or tracked.is_asked
        )
        if tracked.follows is not None and tracked.use.is_bound:
            return saved | {"entry": tracked.follows, "is_reshaped": self._fit.is_reshaped(tracked.follows)}
        if not tracked.is_saved or (value := tracked.value()) is UNBOUND:
            return None
        if type(value) not in PLAIN_TYPES and (entry := self.entry_holding(tracked, value)):
            return saved | {"entry": entry}
        try:
            entry_ = self._encoded(tracked, value)
        except UnstorableError:
            if tracked.is_asked:
                raise
            tracked.is_saved = tracked.role in (Role.LEFTOVER, Role.DERIVED)
            return None
        is_guess = tracked.role is Role.LEFTOVER and not (
            tracked.use.is_read_first or tracked.use.is_read_after
        )
        is_large = sum(math.prod(leaf.shape) for leaf in entry_.leaves) > _MOST_ELEMENTS
        is_unwanted = (is_guess and is_large) or (tracked.role is Role.LEFTOVER and stateful(value))
        return None if is_unwanted and not tracked.is_asked else saved | {"value": entry_}

    def _encoded(self, tracked: Tracked, value: Any) -> Entry:
        try:
            return encode_apart(tracked.variable.name, value, self._state)
        except UnstorableError as error:
            name = tracked.variable.name
            raise UnstorableError(str(error).replace(f"state[{name!r}]", f"the variable {name}", 1)) from None

    def _variables_of(self, frame: FrameType) -> Iterator[Variable]:
        scope = self.scopes.of_frame(frame)
        for name, value in list(scope.values().items()):
            yield (variable := self.scopes.variable(frame, name))
            if name == "self" and is_open(value, ()):
                yield from map(variable.attribute, getattr(value, "__dict__", ()))
        if isinstance(scope, FrameScope):
            module = self.scopes.of_globals(frame.f_globals)
            yield from (Variable(module, (name,)) for name in self._state if name in frame.f_globals)
