"""The settings that a program gives an optimizer or a scheduler, and that it may edit between attempts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

Settings = dict[str, Any]  # by the path of an object in the state: plain values, in dicts and lists

# By the id of a live object, what turns its saved state into the one that it is to load.
Revisions = Mapping[int, Callable[[Any], Any]]


class Edit(NamedTuple):
    """A plain value that the program now builds differently."""

    keys: tuple[str, ...]  # the first is the path in the state
    old: Any
    new: Any


class Tuner(Protocol):
    """One optimizer with its schedulers. It is made before they are restored."""

    optimizer: Any

    @property
    def objects(self) -> list[Any]:
        """Those of the state that it speaks for."""

    def settings(self) -> Settings:
        """As they are now."""

    def revisions(self, edits: Sequence[Edit]) -> Revisions:
        """Have the restore leave the edited settings as the program has built them."""

    def catch_up(self) -> str:
        """After that restore, bring the schedule to where it would be. Returns what the user should know."""

    def stretch(self, ratio: float, epochs: int) -> str:
        """After `catch_up`, if an epoch now has `ratio` times the steps, and so many `epochs` are finished.

        A schedule whose length has changed in that ratio goes to the same place in the data. Returns what
        the user should know.
        """


def rescaled(rate: float, edit: Edit) -> float:
    """A learning rate that training has moved stays at the same fraction of the program's."""
    if rate == edit.old or not edit.old:
        return float(edit.new)
    return float(edit.new * (rate / edit.old))
