"""What a restore would change, and the differences that forbid it."""

from collections.abc import Callable, Mapping
from typing import Any

from stepkeeper._frameworks._adapter import array_adapter, stateful
from stepkeeper.checkpoint._errors import KeyPath, SignatureMismatchError, spell
from stepkeeper.checkpoint._state._encode import MAX_DEPTH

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
        if live is None or type(live) in (int, float, str, bool) or len(path) > MAX_DEPTH:
            return
        if (array_adapter(type(live)) and live.shape != ()) or stateful(live):
            self.differ(path, f"the state has a {type(live).__name__} and the checkpoint has {stored}")
        elif isinstance(live, Mapping | list | tuple):
            for key, item in live.items() if isinstance(live, Mapping) else enumerate(live):
                self.lacks(item, (*path, key), stored)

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
