"""The attributes of some objects that have changed since a moment."""

import operator
from collections.abc import Mapping
from typing import Any

from stepkeeper._frameworks import Attributes

from ._digest import glance_at
from ._encode import encode_apart, is_storable
from ._freezing import thaw
from ._walk import PLAIN_TYPES

_ABSENT = object()
# Others may share an attribute that was changed in place, and the first value of one that was rebound.
_KINDS = {"rebound": False, "in place": True}


class AttributeChanges:
    """Only changes are saved, so all else stays as the program builds it, also after an edit."""

    def __init__(self, owners: Mapping[str, Attributes]) -> None:
        self._owners = {path: _Owner(attributes) for path, attributes in owners.items()}

    @property
    def unstorable(self) -> list[str]:
        """Those that were changed in place and could not be saved."""
        return [f"{path}.{name}" for path, owner in self._owners.items() for name in owner.unstorable]

    def begin(self) -> None:
        """Count from now. What was restored counts as changed for good."""
        for owner in self._owners.values():
            owner.begin()

    def saved(self) -> dict[str, Any]:
        """An `Entry` for each kind of change that there is."""
        found: dict[str, dict[str, dict[str, Any]]] = {}
        for path, owner in self._owners.items():
            for name, value in owner.changed().items():
                kind = "in place" if owner.is_first_value(name, value) else "rebound"
                found.setdefault(kind, {}).setdefault(path, {})[name] = value
        return {kind: encode_apart("attributes", changes, {}) for kind, changes in found.items()}

    def keep(self) -> dict[str, Any]:
        """`saved`, with what has changed by now counting as changed for good."""
        for owner in self._owners.values():
            owner.set(owner.changed())
        return self.saved()

    def restore(self, saved: Mapping[str, Any]) -> None:
        """From what `saved` gave, once that is frozen."""
        for owner in self._owners.values():
            owner.reset()
        for kind, frozen in saved.items():
            live = {path: owner.tracked() for path, owner in self._owners.items()}
            for path, changed in thaw(frozen, "attributes", live, {}, _KINDS[kind]).items():
                if path in self._owners:
                    self._owners[path].set(changed)


class _Owner:
    __slots__ = ("_all", "_baseline", "_glances", "_is_tracked", "_restored", "_values", "unstorable")

    def __init__(self, attributes: Attributes) -> None:
        self._values, self._is_tracked = attributes
        self._baseline: dict[str, Any] = {}
        self._restored: set[str] = set()
        self.unstorable: list[str] = []
        self.begin()

    def tracked(self) -> dict[str, Any]:
        return {name: value for name, value in self._values.items() if self._is_tracked(name, value)}

    def begin(self) -> None:
        self._all = list(self._values.values())
        fresh = {name: value for name, value in self.tracked().items() if name not in self._restored}
        self._baseline |= fresh
        self._glances = {name: _glance(each) for name, each in fresh.items() if not _is_constant(each)}

    def is_first_value(self, name: str, value: Any) -> bool:
        return type(value) not in PLAIN_TYPES and value is self._baseline.get(name)

    def changed(self) -> dict[str, Any]:
        values = self._values
        is_as_it_was = len(values) == len(self._all) and all(
            map(operator.is_, values.values(), self._all, strict=False)
        )
        if is_as_it_was and not (self._glances or self._restored):  # as nearly all modules of a model are
            return {}
        suspects = [*self._glances, *sorted(self._restored)] if is_as_it_was else self.tracked()
        changed = {name: values[name] for name in suspects if name in values and self._has_changed(name)}
        lost = [
            name for name, value in changed.items() if not (type(value) in PLAIN_TYPES or is_storable(value))
        ]
        self.unstorable = [name for name in lost if self.is_first_value(name, changed[name])]
        # A flag such as `is_ready` would do harm if it came back without the object that it stands for.
        if lost:
            lost += [name for name, value in changed.items() if value is True and name != "training"]
        return {name: value for name, value in changed.items() if name not in lost}

    def reset(self) -> None:
        self._values.update(self._baseline)

    def set(self, changed: dict[str, Any]) -> None:
        self._restored.update(changed)
        self._values.update(changed)

    def _has_changed(self, name: str) -> bool:
        before, value = self._baseline.get(name, _ABSENT), self._values[name]
        if name in self._restored or type(value) is not type(before):
            return True
        if _is_constant(value) and _is_constant(before):
            return bool(value != before)
        return value is not before or _glance(value) != self._glances.get(name)


def _is_constant(value: Any) -> bool:
    return type(value) in PLAIN_TYPES or (type(value) is tuple and all(map(_is_constant, value)))


def _glance(value: Any) -> bytes:
    return glance_at(value, may_wait=False, most=100)
