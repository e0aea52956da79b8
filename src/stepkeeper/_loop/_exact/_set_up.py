"""Code between `with` and the first loop that writes to the state's arrays, as it would at every start."""

from collections.abc import Mapping
from typing import Any

from stepkeeper._base import is_user_module
from stepkeeper._frameworks import array_adapter, parts_of, stateful
from stepkeeper.checkpoint import Pickled, glance_at, is_simulation

from ._members import arrays_in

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
        if is_simulation(value.value if type(value) is Pickled else value):
            found[name] = glance_at(value)  # its `reset` may change only numbers
        elif arrays := _writable_arrays(value):
            found[name] = glance_at([*arrays[:_ENDS], *arrays[-_ENDS:]])
    return found


def _writable_arrays(value: Any) -> list[Any]:
    parts = parts_of(value)
    # An optimizer's arrays are its model's, which is named instead.
    if parts is None and (stateful(value) is None or is_user_module(type(value).__module__)):
        parts = [each for _, each in arrays_in(value)]
    arrays = [(each, array_adapter(type(each))) for each in parts or ()]
    return [each for each, adapter in arrays if adapter and adapter.is_writable(each)]
