"""The variables of the user's loops in a checkpoint: saving them, and assigning them again."""

import math
from collections.abc import Container, Iterator, Mapping, MutableMapping
from types import FrameType
from typing import Any, NotRequired, TypedDict

from stepkeeper._base import Hook, describe, log
from stepkeeper._frameworks import stateful
from stepkeeper._loop._caller import UNBOUND, FrameScope, Scopes, Use, Variable, is_open
from stepkeeper.checkpoint import (
    PLAIN_TYPES,
    CheckpointError,
    Entry,
    Frozen,
    UnstorableError,
    encode_apart,
    is_loader,
    thaw,
)

from ._fit import Fit
from ._links import Link, Links, relinked
from ._tracked import Role, Tracked, holds_arrays

# Of an attribute or a global that each pass binds anew. It may never be read, so a large one is left out.
_MOST_ELEMENTS = 4096
_MOST_SETTINGS = 100  # a longer dict holds data


class SavedVariable(TypedDict):
    value: NotRequired[Entry | Frozen]
    entry: NotRequired[str]  # or else, the name in the state that has its value
    links: NotRequired[list[Link]]  # of its arrays that share memory with the state's
    is_reshaped: NotRequired[bool]  # that entry has other shapes than a restart builds
    is_assigned: bool  # the loop binds it to new objects, so its old one must not be written to
    is_open: bool
    is_of_pass: bool
    is_needed: bool  # for the next step


def rebuilt_names(saved: Mapping[str, SavedVariable]) -> dict[str, bool]:
    """The names in the state that are not restored in place, and whether each must still fit."""
    followers = [each for each in saved.values() if "is_reshaped" in each and each["is_assigned"]]
    return {each["entry"]: not each["is_reshaped"] for each in followers}


def _plain_values(name: str, value: Any) -> dict[str, Any]:
    """By their names: the value itself, or the settings in a small dict or a `state_dict`."""
    if type(value) in PLAIN_TYPES:
        return {name: value}
    found = None if is_loader(value) else stateful(value)
    items = found.get() if found else value
    if type(items) is not dict or len(items) > _MOST_SETTINGS:
        return {}
    return {f"{name}[{key!r}]": each for key, each in items.items() if type(each) in PLAIN_TYPES}


class Variables:
    """Made before the state is restored, to see which variables hold its entries."""

    def __init__(self, state: MutableMapping[str, Any], fit: Fit, entering: FrameType) -> None:
        self.scopes, self._state, self._fit = Scopes(state), state, fit
        self.tracked: dict[str, Tracked] = {}
        self.pending: dict[str, SavedVariable] = {}  # until training is back at the checkpoint
        self._restored: set[str] = set()
        self._followed: dict[str, Any] = {}  # each entry that follows a variable, as we last left it
        self._listed_ids: dict[str, int] = {}  # of the objects that a restore has replaced in the state
        # A plain variable is carried from now on: its name, the program's value, and the one that it has now.
        self.on_carry: Hook[[str, Any, Any]] = Hook()
        self.on_unstorable: Hook[[Tracked, UnstorableError]] = Hook()  # of one that is carried
        self.entering_scopes = {self.scopes.of_frame(entering), self.scopes.of_globals(entering.f_globals)}
        for variable in self._variables_of(entering):
            self._follow_if_listed(Tracked(variable, Role.LISTED, Use(variable), is_open=True))

    def __iter__(self) -> Iterator[Tracked]:
        return iter(list(self.tracked.values()))

    def find(self, variable: Variable) -> Tracked | None:
        identity = variable.identity()
        same = (each for each in self.tracked.values() if each.variable.identity() == identity)
        return self.tracked.get(variable.key) or (next(same, None) if variable.owner else None)

    def add(self, tracked: Tracked) -> None:
        self.tracked[tracked.variable.key] = tracked

    def settle_following(self, tracked: Tracked, handled_keys: Container[str]) -> None:
        """For a variable of a loop that itself reads or assigns `handled_keys` of the state."""
        if tracked.use.is_bound and tracked.follows is None:
            self._follow_if_listed(tracked)
        name = tracked.follows
        # Under another name, it may only have been a temporary on the way into the state.
        if name in handled_keys or (name != tracked.variable.path[-1] and tracked.role is not Role.CARRIED):
            tracked.follows = None
        if tracked.is_following and self._listed_ids.get(tracked.variable.key) == id(tracked.variable.get()):
            tracked.variable.set(tracked.last)  # the restore has replaced what it held

    def resume(self, saved: Mapping[str, SavedVariable]) -> None:
        self.pending = dict(saved)
        for tracked in self:
            if tracked.follows and tracked.last is not self._state[tracked.follows]:
                self._listed_ids[tracked.variable.key] = id(tracked.last)
                tracked.last = self._followed[tracked.follows] = self._state[tracked.follows]
            if "is_reshaped" in (self._pending_for(tracked) or ()):
                self._listed_ids.pop(tracked.variable.key, None)
                self.restore(tracked)
        self._restored.clear()  # the code above the loop may rebind them again

    def was_saved(self, tracked: Tracked) -> bool:
        return self._pending_for(tracked) is not None

    def carry(self, frame: FrameType, name: str, restores: bool, is_of_pass: bool) -> None:
        """Without `restores`, a resume assigns it when its loop starts."""
        root, *attributes = name.split(".")
        variable = Variable(self.scopes.nearest(frame, root).scope, (root, *attributes))
        if (value := variable.get()) is UNBOUND:
            raise NameError(
                f"run.carry({name!r}): there is no such variable here; give it its first value above"
            )
        if is_open(value, ()) and not hasattr(type(value), "__dataclass_fields__"):
            for attribute, each in list(getattr(value, "__dict__", {}).items()):
                if not callable(each) or stateful(each):
                    self.carry(frame, f"{name}.{attribute}", restores, is_of_pass)
            return
        use = Use(variable, is_assigned=True)
        tracked = self.find(variable) or Tracked(variable, Role.CARRIED, use, is_of_pass=is_of_pass)
        if is_new := not tracked.is_asked:
            self._encoded(tracked, value)  # refuse now what no checkpoint could hold
            tracked.had_object = stateful(value) is not None
        tracked.is_asked = tracked.is_saved = True
        tracked.role = Role.CARRIED if tracked.role is Role.LISTED else tracked.role
        self.add(tracked)
        given = _plain_values(name, value) if restores and is_new else {}
        if restores and tracked.variable.key not in self._restored:
            self.restore(tracked)
        restored = _plain_values(name, variable.get()) if given else {}
        for each in filter(restored.__contains__, given):
            self.on_carry(each, given[each], restored[each])

    def restore_for_loop(self, is_first: bool) -> None:
        """What ran between two loops has run again, so a variable of the open one is assigned once more."""
        for tracked in self:
            saved, value = self._pending_for(tracked), tracked.variable.get()
            if not saved or not (tracked.is_open or tracked.is_asked) or tracked.role is Role.DERIVED:
                continue
            if is_first and tracked.is_following and type(value) in PLAIN_TYPES and value is not tracked.last:
                self._restored.add(tracked.variable.key)  # a setting that was changed inside the block
                self.pending.pop(tracked.variable.key)
            elif tracked.variable.key not in self._restored or (saved["is_open"] and not is_first):
                self.restore(tracked)

    def restore(self, tracked: Tracked, in_place: bool = False) -> None:
        if (saved := self._pending_for(tracked)) is None:
            return
        self._restored.add(tracked.variable.key)
        if "value" in saved:
            tracked.is_saved = True
            self.assign(tracked, saved["value"], in_place or not saved["is_assigned"])
            if "links" in saved and (value := tracked.variable.get()) is not UNBOUND:
                tracked.variable.set(relinked(value, saved["links"], self._state))
            tracked.last = tracked.variable.get() if tracked.is_following else tracked.last
        elif saved["entry"] in self._state:
            tracked.last = self._followed[saved["entry"]] = self._state[saved["entry"]]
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

    def forget_checkpoint(self) -> list[str]:
        """Training is back where it was. Returns the variables that it needs, and that were not found."""
        needed = [
            key for key, saved in self.pending.items() if saved["is_needed"] and key not in self._restored
        ]
        names = [key.partition(": ")[2] for key in needed]
        self.pending, self._listed_ids = {}, {}
        return [name for name in names if name.removeprefix("self.").partition(".")[0] not in self._state]

    def update_state(self) -> None:
        """Have each name in the state take the newest value of the variables that follow it.

        There are two where a function trains for an epoch, as in `state = train_epoch(state)`.
        """
        for tracked in self.tracked.values():
            if tracked.follows is None or not tracked.is_open or not tracked.use.is_bound:
                continue
            value, name = tracked.variable.get(), tracked.follows
            if self._state.get(name) is not self._followed[name]:
                tracked.follows = None  # the program assigns that name itself
            elif value is not UNBOUND and value is not tracked.last:
                self._state[name] = self._followed[name] = tracked.last = value

    def set_entry(self, name: str, value: Any) -> None:
        """In the state, and in the variables that it follows."""
        self._state[name] = self._followed[name] = value
        for tracked in self:
            if tracked.is_following and tracked.follows == name and tracked.is_open:
                tracked.last = value
                tracked.variable.set(value)

    def relink_entries(self, links: Mapping[str, list[Link]]) -> None:
        """Have the state's arrays share memory with one another as they did at the save."""
        for name in links.keys() & self._state.keys():
            old = self._state[name]
            if (new := relinked(old, links[name], self._state)) is old:
                continue
            holders = [each for each in self if each.variable.get() is old]
            self.set_entry(name, new)
            for tracked in holders:
                tracked.variable.set(new)
                tracked.last = new

    def follow_unread(self) -> None:
        """For a loop that cannot be read. A number that looks like an entry may be something else."""
        for tracked in self:
            if tracked.role is Role.LISTED and tracked.variable.path[-1] == tracked.follows:
                tracked.use.is_bound = tracked.use.is_assigned = holds_arrays(tracked.last)

    def saved(self, links: Links) -> dict[str, SavedVariable]:
        found = {key: each for key, each in self.pending.items() if key not in self._restored}
        for key, tracked in self.tracked.items():
            if key not in found and (saved := self._saved(tracked, links)):
                found[key] = saved
        return found

    def note_last_values(self) -> None:
        """A loop is being left, and its function may return."""
        self.update_state()
        for tracked in self:
            is_saved = tracked.is_saved and (tracked.is_open or tracked.is_asked)
            if is_saved and tracked.follows is None and (value := tracked.variable.get()) is not UNBOUND:
                tracked.last = value

    def out_of_reach(self) -> list[Tracked]:
        """Those that are saved, of a function that has returned while its loop was still open."""
        saved = [each for each in self if each.is_open and (each.is_saved or each.is_following)]
        return [each for each in saved if each.role >= Role.WATCHED and each.variable.get() is UNBOUND]

    def close(self) -> None:
        self.tracked, self.pending, self.scopes, self._state = {}, {}, Scopes({}), {}
        self._followed, self.entering_scopes = {}, set()

    def _follow_if_listed(self, tracked: Tracked) -> None:
        value, own_name = tracked.variable.get(), tracked.variable.path[-1]
        names = [name for name, entry in self._state.items() if entry is value]
        is_shared_by_chance = type(value) in PLAIN_TYPES or (type(value) is tuple and not value)
        is_taken = any(each.follows in names and each.is_following for each in self)
        if own_name in names or (names and not is_shared_by_chance and not is_taken):
            tracked.follows, tracked.last = own_name if own_name in names else names[0], value
            self._followed[tracked.follows] = value
            self.add(tracked)

    def _pending_for(self, tracked: Tracked) -> SavedVariable | None:
        """By its key or else by its name, since its function may have been renamed."""
        key, suffix = tracked.variable.key, f": {tracked.variable.name}"
        for other, saved in [] if key in self.pending else list(self.pending.items()):
            is_orphan = other not in self.tracked and saved["is_needed"]
            if is_orphan and other.endswith(suffix) and saved["is_of_pass"] == tracked.is_of_pass:
                self.pending[key] = self.pending.pop(other)
                break
        return self.pending.get(key)

    def _saved(self, tracked: Tracked, links: Links) -> SavedVariable | None:
        is_open = tracked.is_open or tracked.is_asked
        saved = SavedVariable(
            is_assigned=not tracked.is_restored_in_place,
            is_open=is_open,
            is_of_pass=tracked.is_of_pass,
            is_needed=tracked.role >= Role.WATCHED and (tracked.is_open or not tracked.is_of_pass),
        )
        # While a function that it was passed to trains on, the caller may still need the value that it had.
        is_behind = tracked.use.is_read_below and tracked.last is not self._state.get(tracked.follows or "")
        if tracked.follows is not None and tracked.use.is_bound and not is_behind:
            return saved | {"entry": tracked.follows, "is_reshaped": self._fit.is_reshaped(tracked.follows)}
        if not (tracked.is_saved or tracked.is_following) or (value := tracked.value()) is UNBOUND:
            return None
        for name, entry in self._state.items() if type(value) not in PLAIN_TYPES else ():
            if entry is value:
                return saved | {"entry": name}
        if not (encoded := self._encoded_if_wanted(tracked, value)):
            return None
        if found := links.of(value):
            saved["links"] = found
        saved["value"] = encoded
        return saved

    def _encoded_if_wanted(self, tracked: Tracked, value: Any) -> Entry | None:
        if tracked.is_new_object(value):
            return None  # the user has been told
        try:
            encoded = self._encoded(tracked, value)
        except UnstorableError as error:
            if "was donated" in str(error) and not tracked.is_of_pass:
                return None  # to the function that trains for this epoch, whose own variable is saved
            if tracked.is_asked:  # to fail the save would lose all the rest too
                self.on_unstorable(tracked, error)
                return None
            tracked.is_saved = tracked.role < Role.WATCHED  # or else it is named
            return None
        use = tracked.use
        is_guess = tracked.role is Role.LEFTOVER and use.is_always_bound and not use.is_read_after
        is_guess = is_guess and not (use.is_read_unseen and tracked.variable.owner)
        is_large = sum(math.prod(leaf.shape) for leaf in encoded.leaves) > _MOST_ELEMENTS
        return None if is_guess and is_large and not (tracked.is_asked or use.is_read_first) else encoded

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
