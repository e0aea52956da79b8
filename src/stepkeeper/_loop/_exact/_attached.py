"""Hooks and functions that training attaches to the state's objects, or takes off."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from stepkeeper._base import first_few
from stepkeeper._frameworks import adapters, stateful
from stepkeeper.checkpoint import objects_of

_MOST_SHOWN = 4

# Each piece of code that has come or gone, as in "model.fc: the hook clip", and how often it is there.
Changes = dict[str, int]


class AttachedCode:
    """Only a resume shows whether the program makes the same changes again by itself."""

    def __init__(self, state: Mapping[str, Any], resumed: Changes) -> None:
        self._objects = {path: each for path, each in objects_of(state).items() if stateful(each)}
        self._awaited = resumed
        self._piled_up: set[str] = set()
        self._at_first_step: Counter[str] | None = None

    def begin_training(self) -> None:
        self._at_first_step = self._present()

    def saved(self) -> Changes:
        if self._at_first_step is None:
            return self._awaited
        present = self._present()
        changed = sorted(each for each, _ in present.items() ^ self._at_first_step.items())
        return {each: present[each] for each in changed} | self._awaited

    def note_caught_up(self) -> None:
        """What is still lacking may yet be attached by the next step, unless it piles up."""
        present = self._present() if self._awaited else Counter()
        self._awaited = {each: count for each, count in self._awaited.items() if count != present[each]}
        self._piled_up = {each for each, count in self._awaited.items() if 0 < present[each] < count}

    def not_redone(self) -> str | None:
        """Once the resumed program has taken a step: the warning, if it needs one."""
        present = self._present() if self._awaited else Counter()
        awaited = {
            each: count
            for each, count in self._awaited.items()
            if count != present[each] or each in self._piled_up
        }
        self._awaited = {}
        if not awaited:
            return None
        texts = [f"{each} is {'missing' if count else 'back'}" for each, count in awaited.items()]
        found = first_few(texts, _MOST_SHOWN, "; ")
        advice = "Attach it once, above the first loop, and have it look at run.step or run.epoch"
        return f"the resume is not exact: training had attached or removed code ({found}). {advice}"

    def _present(self) -> Counter[str]:
        return Counter(
            f"{name}.{path}: {code}" if path else f"{name}: {code}"
            for name, value in self._objects.items()
            for adapter in adapters()
            for path, code in adapter.attached_code(value)
        )
