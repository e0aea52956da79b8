"""Code between `with` and the first loop that writes to the state's arrays, as it would at every start."""

from collections.abc import Mapping
from typing import Any

from stepkeeper._frameworks import array_adapter, parts_of
from stepkeeper.checkpoint import glance_at

_ENDS = 16  # of a model, this many arrays at each end are looked at


class SetUp:
    """Made on entering, once the state is restored."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._glances = _glances(state)

    def overwritten(self, state: Mapping[str, Any]) -> list[str]:
        return [name for name, glance in _glances(state).items() if self._glances.get(name, glance) != glance]


def _glances(state: Mapping[str, Any]) -> dict[str, bytes]:
    found = {}
    for name, value in state.items():
        parts = [value, *(parts_of(value) or ())]
        arrays = [
            each for each in parts if (adapter := array_adapter(type(each))) and adapter.is_writable(each)
        ]
        if arrays:
            found[name] = glance_at([*arrays[:_ENDS], *arrays[-_ENDS:]])
    return found
