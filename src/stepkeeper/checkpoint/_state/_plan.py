"""What a restore would change, and the differences that forbid it."""

from collections.abc import Callable
from typing import Any

from stepkeeper._frameworks import array_adapter, stateful
from stepkeeper.checkpoint._errors import KeyPath, SignatureMismatchError, spell
from stepkeeper.checkpoint._state._walk import PLAIN_TYPES, items_of, walk

MAX_DIFFERENCES_SHOWN = 20


class Plan:
    def __init__(self) -> None:
        self.differences: list[str] = []
        self.changes: list[Callable[[], object]] = []

    def differ(self, path: KeyPath, difference: str) -> Any:
        """Note a difference. Returns None, to stand for the value that cannot be restored."""
        self.differences.append(f"{spell(path)}: {difference}")

    def lacks(self, live: Any, path: KeyPath, stored: str) -> None:
        """Note each array or stateful object in `live`, for which the checkpoint has only `stored`."""
        if type(live) in PLAIN_TYPES:
            return
        for inner, value in walk(live, lambda each: () if stateful(each) else items_of(each)):
            if (array_adapter(type(value)) and value.shape != ()) or stateful(value):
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
