"""From a checkpoint back into a live state: first a plan that changes nothing, then the changes."""

import functools
from collections.abc import Callable, Container, Hashable, Mapping, MutableMapping
from typing import Any

from stepkeeper._frameworks import Revisions

from ._decode import Decoder
from ._plan import ArrayDecoder, Plan, StoredState


def plan_restore(
    reader: StoredState,
    state: MutableMapping[str, Any],
    rebuilt: Mapping[str, bool] | None = None,
    revisions: Revisions | None = None,
    added_keys: Container[tuple[int, Any]] = (),
) -> Callable[[], None]:
    """Read and check all that `state` names, and return the function that puts it in place.

    The names in `rebuilt` get new values. It says of each whether that must still fit the live one.
    `added_keys` are those of a dict, given by its id, that the checkpoint need not have.
    """
    rebuilt = rebuilt or {}
    homes: dict[Hashable, Any] = {}
    for _ in range(2):  # a second time, knowing the homes, if ties would depend on the order of the names
        plan = Plan(revisions, added_keys)
        arrays = ArrayDecoder(plan, homes)
        decoder = Decoder(reader, plan, arrays, state)
        values = {}
        for name, live in state.items():
            plan.is_strict = rebuilt.get(name, True)
            values[name] = decoder.entry(name, live, in_place=name not in rebuilt)
        plan.check(reader.location)
        if not arrays.missed_a_home:
            break
    if replaced := {name: value for name, value in values.items() if value is not state[name]}:
        if not isinstance(state, MutableMapping):
            raise TypeError(f"state must be a dict, so that {next(iter(replaced))!r} can be replaced in it")
        plan.changes.append(functools.partial(state.update, replaced))
    return plan.apply


def restore_value(reader: StoredState, name: str, live: Any, state: Mapping[str, Any], in_place: bool) -> Any:
    """The stored value of one name that belongs with `state`. It need not fit `live`."""
    plan = Plan()
    plan.is_strict = False
    value = Decoder(reader, plan, ArrayDecoder(plan, {}), state).entry(name, live, in_place)
    plan.check(reader.location)
    plan.apply()
    return value
