"""The attributes of some objects that have changed since a moment."""

import operator
from collections.abc import Mapping
from typing import Any

from stepkeeper._frameworks import Attributes

from ._digest import glance_at
from ._encode import is_storable
from ._walk import PLAIN_TYPES

_ABSENT = object()


class AttributeChanges:
    """Only changes are saved, so all else stays as the program builds it, also after an edit."""

    def __init__(self, owners: Mapping[str, Attributes]) -> None:
        self._owners = {path: _Owner(attributes) for path, attributes in owners.items()}

    def begin(self) -> None:
        """Count from now. What was restored counts as changed for good."""
        for owner in self._owners.values():
            owner.begin()

    def get(self) -> dict[str, dict[str, Any]]:
        return {path: changed for path, owner in self._owners.items() if (changed := owner.changed())}

    def template(self) -> dict[str, dict[str, Any]]:
        return {path: owner.tracked() for path, owner in self._owners.items()}

    def set(self, changes: Mapping[str, dict[str, Any]]) -> None:
        for path, owner in self._owners.items():
            owner.set(changes.get(path, {}))


class _Owner:
    __slots__ = ("_all", "_baseline", "_glances", "_is_tracked", "_restored", "_values")

    def __init__(self, attributes: Attributes) -> None:
        self._values, self._is_tracked = attributes
        self._baseline: dict[str, Any] = {}
        self._restored: set[str] = set()
        self.begin()

    def tracked(self) -> dict[str, Any]:
        return {name: value for name, value in self._values.items() if self._is_tracked(name, value)}

    def begin(self) -> None:
        self._all = list(self._values.values())
        fresh = {name: value for name, value in self.tracked().items() if name not in self._restored}
        self._baseline |= fresh
        self._glances = {
            name: _glance(value) for name, value in fresh.items() if type(value) not in PLAIN_TYPES
        }

    def changed(self) -> dict[str, Any]:
        values = self._values
        is_as_it_was = len(values) == len(self._all) and all(map(operator.is_, values.values(), self._all))
        if is_as_it_was and not (self._glances or self._restored):  # as nearly all modules of a model are
            return {}
        changed = {name: value for name, value in self.tracked().items() if self._has_changed(name, value)}
        # A flag that came back without the object that it stands for would do harm.
        if all(type(value) in PLAIN_TYPES or is_storable(value) for value in changed.values()):
            return changed
        return {name: value for name, value in changed.items() if name == "training"}

    def set(self, changed: dict[str, Any]) -> None:
        self._restored.update(changed)
        self._values.update(self._baseline | changed)

    def _has_changed(self, name: str, value: Any) -> bool:
        before = self._baseline.get(name, _ABSENT)
        if name in self._restored or type(value) is not type(before):
            return True
        if type(value) in PLAIN_TYPES:
            return bool(value != before)
        return value is not before or _glance(value) != self._glances.get(name)


def _glance(value: Any) -> bytes:
    return glance_at(value, may_wait=False, most=100)
