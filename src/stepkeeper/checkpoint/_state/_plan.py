"""What a restore would change, array by array, and the differences that forbid it."""

import functools
from collections.abc import Callable, Container, Hashable, Iterable
from typing import Any, NamedTuple, Protocol

from stepkeeper._frameworks import (
    Adapter,
    Node,
    Revisions,
    ShardedLike,
    Stored,
    adapter,
    array_adapter,
    stateful,
)
from stepkeeper.checkpoint._errors import KeyPath, SignatureMismatchError, spell

from ._frozen import StackRow
from ._pickled import Pickled
from ._walk import PLAIN_TYPES, items_of, walk

MAX_DIFFERENCES_SHOWN = 20


class StoredState(Protocol):
    """One checkpoint, as the decoder reads it."""

    location: str

    @property
    def trees(self) -> dict[str, Any]: ...

    def array(self, name: str, key: str) -> Stored | None:
        """None for one that was left out on purpose."""

    def spread_over(self, name: str, node: Node) -> Iterable[tuple[StoredState, Node]]:
        """The other ranks' nodes of a dict that is spread, each with the checkpoint as that rank has it."""


class Plan:
    def __init__(
        self, revisions: Revisions | None = None, added_keys: Container[tuple[int, Any]] = ()
    ) -> None:
        self.revisions, self.added_keys = revisions or {}, added_keys
        self.is_strict = True  # the stored values must have the live ones' structure, dtypes and shapes
        self.differences: list[str] = []
        self.changes: list[Callable[[], object]] = []

    def differ(self, path: KeyPath, difference: str) -> Any:
        """Note a difference. Returns None, to stand for the value that cannot be restored."""
        self.differences.append(f"{spell(path)}: {difference}")

    def lacks(self, live: Any, path: KeyPath, stored: str) -> None:
        """Note each array or stateful object in `live`, for which the checkpoint has only `stored`."""
        if type(live) in PLAIN_TYPES or not self.is_strict:
            return
        for inner, value in walk(live, lambda each: () if stateful(each) else items_of(each)):
            if (
                (array_adapter(type(value)) and value.shape != ())
                or stateful(value)
                or type(value) is Pickled
            ):
                difference = f"the state has a {type(value).__name__} and the checkpoint has {stored}"
                self.differ((*path, *inner), difference)

    def check(self, checkpoint: str) -> None:
        if not self.differences:
            return
        lines = self.differences[:MAX_DIFFERENCES_SHOWN]
        if hidden := len(self.differences) - len(lines):
            lines.append(f"and {hidden} more")
        heading = f"the checkpoint {checkpoint!r} does not fit the state:"
        advice = "To keep what fits, restore only those names with a Checkpointer, and save to a new folder."
        raise SignatureMismatchError("\n  ".join([heading, *lines]) + f"\n{advice}")

    def apply(self) -> None:
        for change in self.changes:
            change()


class Mode(NamedTuple):
    """How values are restored in one part of the state."""

    in_place: bool  # False inside an object's `state_dict`, where the live values are only a guide
    places_arrays: bool  # False where the object's `load_state_dict` moves arrays to their devices


class ArrayDecoder:
    def __init__(self, plan: Plan, homes: dict[Any, Any]) -> None:
        """`homes` gathers the live arrays that are written in place, for all that is tied to them."""
        self._plan = plan
        self._homes = homes
        self.missed_a_home = False  # a tied array was built anew before its live one was met
        self._built: dict[Any, Any] = dict(homes)
        self._ties: dict[Hashable, tuple[Stored, KeyPath, Any]] = {}
        self._unstacked: dict[tuple[Stored, bool], list[Any]] = {}
        self._read_stack = functools.cache(lambda stack: stack.whole())

    def row(self, stack: Stored, number: int) -> Stored:
        return StackRow(stack, number, self._read_stack(stack))

    def rows(self, stack: Stored, node: Node, path: KeyPath, mode: Mode) -> list[Any] | None:
        """Each row of a stack as a new array, unless it was restored by itself. `node` describes a row."""
        key = stack, mode.places_arrays
        if key not in self._unstacked:
            order = {"order": [0, *(axis + 1 for axis in node["order"])]} if "order" in node else {}
            if (whole := self.decode(stack, node | order, None, path, mode)) is None:
                return None
            rows = self._unstacked[key] = adapter(node["type"]).unstack(whole, node)
            for (stored, _, place), built in self._built.items():
                if type(stored) is StackRow and (stored.stack, place) == key:
                    rows[stored.number] = built
        return self._unstacked[key]

    def decode(self, stored: Stored, node: Node, live: Any, path: KeyPath, mode: Mode) -> Any:
        library = adapter(node["type"])
        like = None
        if type(live) is ShardedLike:
            like = live.array if array_adapter(type(live.array)) is library else None
        elif owner := array_adapter(type(live)):
            difference = self._difference(stored, node, owner, live, path, mode)
            if difference and self._plan.is_strict:
                self._plan.differ(path, difference)
            like = live if owner is library and not difference else None
        else:
            self._plan.lacks(live, path, "an array")
        if self._plan.differences:
            return None  # nothing will be restored, so nothing more is read
        in_place = mode.in_place and like is not None and library.is_writable(like)
        place = mode.places_arrays and not in_place
        # Tied arrays are built once, and so come back as one object.
        key = stored, node.get("parameter"), place
        if type(stored) is StackRow and (rows := self._unstacked.get((stored.stack, place))):
            self._built.setdefault(key, rows[stored.number])
        if key not in self._built:
            try:
                self._built[key] = library.build(stored, node, like, place)
            except LookupError as error:
                return self._plan.differ(path, str(error))
        if not in_place:
            return self._built[key]
        self._plan.changes.append(functools.partial(library.write, live, self._built[key]))
        home = stored, node.get("parameter"), True
        is_unstacked = type(stored) is StackRow and (stored.stack, True) in self._unstacked
        if (is_unstacked or home in self._built) and home not in self._homes:
            self.missed_a_home = True
        self._built[home] = self._homes.setdefault(home, live)
        return live

    def _difference(
        self, stored: Stored, node: Node, owner: Adapter, live: Any, path: KeyPath, mode: Mode
    ) -> str | None:
        try:
            dtype, shape, _, identity, details, shard = owner.describe(live)
        except TypeError as error:
            return str(error)
        have = (details or {}).get("dtype", dtype), shard.whole if shard else shape
        want = node.get("dtype", stored.dtype), stored.shape
        # A numpy scalar is a number like any other, and a string's length is part of its dtype.
        if have != want and not (node.get("scalar") and (details or {}).get("scalar")):
            if not mode.in_place and 0 in have[1]:
                return None  # an object's empty array, which its `load_state_dict` will replace
            return f"{want[0]}{list(want[1])} in the checkpoint, {have[0]}{list(have[1])} in the state"
        if not owner.is_writable(live):
            return None
        # A JAX program often starts from numpy arrays, which its first step turns into JAX's.
        saved_by = adapter(node["type"])
        if saved_by is not owner and not saved_by.is_immutable and live.shape != ():
            return f"a {node['type']} array in the checkpoint, a {owner.library} one in the state"
        if shard is None and (mode.in_place or not mode.places_arrays):
            # `live` is kept, so that no other array can come to have its address.
            first, first_path, _ = self._ties.setdefault(identity, (stored, path, live))
            if first != stored:
                return f"tied to {spell(first_path)} in the state but not in the checkpoint"
        return None
