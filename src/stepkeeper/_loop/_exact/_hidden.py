"""What training changes in the state's objects that their `state_dict` leaves out, such as gradients."""

from collections.abc import Callable, Mapping
from typing import Any

from stepkeeper._frameworks import HiddenState, adapters
from stepkeeper.checkpoint import AttributeChanges, Entry, Frozen, encode_apart, objects_of, thaw


class Hidden:
    def __init__(self, state: Mapping[str, Any], step: Callable[[], int]) -> None:
        self._state, objects = state, objects_of(state)
        owners, seen = {}, set()
        for path, value in objects.items():
            for name, attributes in (each for adapter in adapters() for each in adapter.attributes_of(value)):
                if id(attributes.values) not in seen:
                    seen.add(id(attributes.values))
                    owners[f"{path}/{name}"] = attributes
        self._attributes = AttributeChanges(owners)
        found = {adapter.library: adapter.hidden_state(objects, step) for adapter in adapters()}
        self._by_library: dict[str, HiddenState] = {name: each for name, each in found.items() if each}

    def begin_training(self, zeroes_gradients: bool) -> None:
        self._attributes.begin()
        for each in self._by_library.values():
            each.begin_training(zeroes_gradients)

    def get(self) -> dict[str, Any]:
        return {name: each.get() for name, each in self._parts().items()}

    def saved(self) -> Entry:
        return encode_apart("hidden", self.get(), self._state)

    def restore(self, frozen: Frozen) -> None:
        parts = self._parts()
        values = thaw(
            frozen, "hidden", {name: each.template() for name, each in parts.items()}, self._state, False
        )
        for name in parts.keys() & values.keys():
            parts[name].set(values[name])

    def close(self) -> None:
        for each in self._by_library.values():
            each.close()
        self._state, self._by_library, self._attributes = {}, {}, AttributeChanges({})

    def _parts(self) -> dict[str, Any]:
        return {"attributes": self._attributes, **self._by_library}
