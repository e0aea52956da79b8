"""Whether a restart, which builds the state as it was on entering, could still take a checkpoint of it."""

from collections.abc import Mapping
from typing import Any

from stepkeeper._base import first_few, log
from stepkeeper._frameworks import array_adapter, parts_of, stateful
from stepkeeper.checkpoint import RUN_STATE_NAME, Pickled, Snapshot, data_in, objects_of

_MOST_SHOWN = 4
_ADVICE_FOR_MODEL = "Give it this form above the block, as prune.identity does for pruning"
_ADVICE = (
    "Make each object once, above the block, with its own name in the state. "
    "An optimizer may hold frozen parameters, or gain a group by add_param_group"
)


class Fit:
    def __init__(self, state: Mapping[str, Any], speaks: bool) -> None:
        self._state, self._speaks = state, speaks
        self._at_entry = {name: _outline(name, value) for name, value in state.items()}
        self._forms: dict[str, Any] = {}  # of each name when it was last looked at
        self._members: dict[str, tuple[int, set[int]]] = {}  # the ids of each model, and of its parts
        self._exempt: set[str] = set()
        self.misfits: dict[str, str] = {}

    def begin_training(self) -> None:
        self._members = {name: (id(value), _members_of(value)) for name, value in self._state.items()}

    def is_reshaped(self, name: str) -> bool:
        """Of a name that follows a variable, and so is built anew if it has to be."""
        if stateful(self._state[name]):
            return False
        self._exempt.add(name)
        return bool(self._differences(name))

    def check(self, snapshot: Snapshot) -> None:
        for name in snapshot.trees.keys() - self._exempt - self.misfits.keys() - {RUN_STATE_NAME}:
            leaves = snapshot.regions[name].layout.leaves if name in snapshot.regions else []
            value = self._state[name]
            form = type(value), id(value) if stateful(value) else None, leaves
            if self._forms.get(name) != form and (differences := self._differences(name)):
                self._tell(name, differences)
            elif self._has_lost_a_member(name):
                self._tell(name, ["a layer or a parameter has been replaced"])
            self._forms[name] = form

    def close(self) -> None:
        self._state = {}

    def _has_lost_a_member(self, name: str) -> bool:
        model, members = self._members.get(name, (0, set()))
        return (
            bool(members) and model == id(self._state[name]) and not members <= _members_of(self._state[name])
        )

    def _differences(self, name: str) -> list[str]:
        built, now = self._at_entry.get(name, {}), _outline(name, self._state[name])
        unseen = tuple(f"{path}/" for path in data_in({name: self._state[name]}))
        found = [f"{key} is gone" for key in built if key not in now and not key.startswith(unseen)]
        for key, (form, is_needed) in now.items():
            if key not in built and is_needed:
                found.append(f"{key} is new")
            elif key in built and built[key][0] not in (form, None):
                found.append(f"{key} was {built[key][0]} and is {form}")
        return found

    def _tell(self, name: str, differences: list[str]) -> None:
        shown = first_few(differences, _MOST_SHOWN, "; ")
        self.misfits[name] = f"state[{name!r}] no longer fits what a restart builds ({shown})"
        if self._speaks:
            advice = _ADVICE_FOR_MODEL if parts_of(self._state[name]) else _ADVICE
            log.warning(f"{self.misfits[name]}, so a restart cannot resume it from this checkpoint. {advice}")


def _members_of(value: Any) -> set[int]:
    """Buffers come and go, and so do the parameters that FSDP gathers."""
    parts = parts_of(value) or ()
    return {id(part) for part in parts if callable(part) or type(part).__name__ == "Parameter"}


def _outline(name: str, entry: Any) -> dict[str, tuple[str | None, bool]]:
    """The form of each part, and whether a restart must build it for the checkpoint's to be taken."""
    outline: dict[str, tuple[str | None, bool]] = {}
    for path, value in objects_of({name: entry}).items():
        if array_adapter(type(value)):
            if value.shape != ():
                outline[path] = _form(value), False
        elif type(value) is Pickled:
            outline[path] = f"a pickled {type(value.value).__name__}", True
        elif found := stateful(value):
            outline[path] = type(value).__name__, True
            outline |= {f"{path}/{key}": (_form(each), True) for key, each in found.required().items()}
    return outline


def _form(array: Any) -> str | None:
    """None if any will do."""
    if not array_adapter(type(array)) or 0 in array.shape:
        return None
    return f"{str(array.dtype).removeprefix('torch.')}{list(array.shape)}"
