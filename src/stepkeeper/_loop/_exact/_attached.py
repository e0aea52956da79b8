"""Hooks and functions that training attaches to the state's objects, or takes off."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from stepkeeper._base import first_few
from stepkeeper._frameworks import adapters
from stepkeeper.checkpoint import objects_of

from ._findings import Findings

_MOST_SHOWN = 4

# Each piece of code that has come or gone, as in "model.fc: the hook clip", and how often it is there.
Changes = dict[str, int]


class AttachedCode:
    """Only a resume shows whether the program makes the same changes again by itself."""

    def __init__(self, state: Mapping[str, Any], resumed: Changes) -> None:
        self._state, self._awaited = state, resumed
        self._at_entry = self._present()
        self._piled_up: set[str] = set()

    def saved(self) -> Changes:
        present = self._present()
        changed = sorted(each for each, _ in present.items() ^ self._at_entry.items())
        return {each: present[each] for each in changed} | self._awaited

    def note_caught_up(self) -> None:
        """What is still lacking may yet be attached by the next step, unless it piles up."""
        if self._awaited:
            present = self._present()
            self._awaited = {each: count for each, count in self._awaited.items() if count != present[each]}
            self._piled_up = {each for each, count in self._awaited.items() if 0 < present[each] < count}

    def tell_of_lost(self, findings: Findings) -> None:
        """Once the resumed program has taken a step."""
        if not self._awaited:
            return
        present, lost = self._present(), []
        for each, count in self._awaited.items():
            differs = count != present[each] or each in self._piled_up
            if differs and not findings.is_ignored(each.partition(": ")[0]):
                lost.append(f"{each} is {'missing' if count else 'back'}")
        self._awaited = {}
        if lost:
            fault = f"training had attached or removed code ({first_few(lost, _MOST_SHOWN, '; ')})"
            advice = "Attach it once, above the first loop, and have it look at run.step or run.epoch"
            findings.say(f"the resume may not be exact: {fault}. {advice}")

    def _present(self) -> Counter[str]:
        return Counter(
            f"{name}.{path}: {code}" if path else f"{name}: {code}"
            for name, value in objects_of(self._state).items()
            for adapter in adapters()
            for path, code in adapter.attached_code(value)
        )
