"""What training changes in the state's objects that their `state_dict` leaves out, such as gradients."""

from collections.abc import Callable, Container, Hashable, Iterator, Mapping
from typing import Any

from stepkeeper._frameworks import Attributes, HiddenState, adapters
from stepkeeper._loop._caller import is_open
from stepkeeper.checkpoint import PLAIN_TYPES, AttributeChanges, encode_apart, objects_of, thaw

# By the name of the part that it is of. Each is an `Entry` when it is saved, and a `Frozen` when it is read.
SavedHidden = dict[str, Any]


class Hidden:
    def __init__(self, state: Mapping[str, Any], step: Callable[[], int]) -> None:
        objects = objects_of(state)
        listed = {id(each) for each in (*state.values(), *objects.values())}
        owners = {id(each.values): (path, each) for path, each in reversed(list(_owners(objects, listed)))}
        self.attributes = AttributeChanges(dict(reversed(owners.values())))
        found = {adapter.library: adapter.hidden_state(objects, step) for adapter in adapters()}
        self._by_library: dict[str, HiddenState] = {name: each for name, each in found.items() if each}

    def begin_training(self, zeroes_gradients: bool) -> None:
        self.attributes.begin()
        for each in self._by_library.values():
            each.begin_training(zeroes_gradients)

    def saved(self) -> SavedHidden:
        by_library = {name: encode_apart(name, each.get(), {}) for name, each in self._by_library.items()}
        return {"attributes": self.attributes.saved(), **by_library}

    def restore(self, saved: SavedHidden) -> None:
        self.attributes.restore(saved["attributes"])
        for name, each in self._by_library.items():
            if name in saved:
                each.set(thaw(saved[name], name, each.template(), {}, in_place=False))

    def close(self) -> None:
        for each in self._by_library.values():
            each.close()
        self._by_library, self.attributes = {}, AttributeChanges({})


def _owners(objects: Mapping[str, Any], listed: Container[Hashable]) -> Iterator[tuple[str, Attributes]]:
    for path, value in objects.items():
        # Only the first adapter that knows it: a Keras layer may be a module of torch's too.
        found = (list(adapter.attributes_of(value)) for adapter in adapters())
        for name, attributes in next(filter(None, found), []):
            yield from _with_helpers(f"{path}/{name}", attributes, listed)


def _with_helpers(
    path: str, attributes: Attributes, listed: Container[Hashable]
) -> Iterator[tuple[str, Attributes]]:
    """Also those of the user's plain objects that it holds, such as a source of noise or a configuration."""
    values, is_tracked = attributes
    helpers = {
        name: each for name, each in values.items() if is_tracked(name, each) and _is_helper(each, listed)
    }
    skipped = frozenset(name for name, each in values.items() if name in helpers or _is_listed(each, listed))
    yield path, Attributes(values, lambda name, value: name not in skipped and is_tracked(name, value))
    for name, each in helpers.items():
        yield f"{path}.{name}", Attributes(vars(each), lambda _, value: not callable(value))


def _is_helper(value: Any, listed: Container[Hashable]) -> bool:
    return hasattr(value, "__dict__") and is_open(value, listed) and not isinstance(value, type)


def _is_listed(value: Any, listed: Container[Hashable]) -> bool:
    return type(value) not in PLAIN_TYPES and id(value) in listed
