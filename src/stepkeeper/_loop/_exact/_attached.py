"""Hooks and functions that training attaches to the state's objects, or takes off."""

from collections.abc import Mapping
from typing import Any

from stepkeeper._base import first_few
from stepkeeper._frameworks import adapters, stateful
from stepkeeper.checkpoint import objects_of

_MOST_SHOWN = 4

# Each piece of code that has come or gone, as in "model.fc: the hook clip", and whether it is there.
Changes = dict[str, bool]


class AttachedCode:
    """Only a resume shows whether the program makes the same changes again by itself."""

    def __init__(self, state: Mapping[str, Any], resumed: Changes) -> None:
        self._objects = {path: each for path, each in objects_of(state).items() if stateful(each)}
        self._awaited = resumed
        self._at_first_step: set[str] | None = None

    def begin_training(self) -> None:
        self._at_first_step = self._present()

    def saved(self) -> Changes:
        if self._at_first_step is None:
            return self._awaited
        present = self._present()
        return {each: each in present for each in sorted(present ^ self._at_first_step)} | self._awaited

    def note_redone(self) -> None:
        if self._awaited:
            present = self._present()
            self._awaited = {each: was for each, was in self._awaited.items() if was != (each in present)}

    def not_redone(self) -> str | None:
        """Once the resumed program has taken a step: the warning, if it needs one."""
        self.note_redone()
        awaited, self._awaited = self._awaited, {}
        if not awaited:
            return None
        texts = [f"{each} is {'missing' if was else 'back'}" for each, was in awaited.items()]
        found = first_few(texts, _MOST_SHOWN, "; ")
        advice = "Make that change on a resume too, as under `if run.step >= n` in place of `== n`"
        return f"the resume is not exact: training had attached or removed code ({found}). {advice}"

    def _present(self) -> set[str]:
        return {
            f"{name}.{path}: {code}" if path else f"{name}: {code}"
            for name, value in self._objects.items()
            for adapter in adapters()
            for path, code in adapter.attached_code(value)
        }
