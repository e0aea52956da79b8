"""What a resume would get wrong, gathered into one warning with the lines to paste."""

import re
from collections import defaultdict
from enum import Enum, auto
from typing import NamedTuple

from stepkeeper._base import log

PICKLED_IMPORT = " (Pickled is imported from stepkeeper)"


class Remedy(Enum):
    CARRY = auto()
    IGNORE = auto()
    LIST = auto()  # in the state
    PICKLE = auto()
    OTHER = auto()


class Finding(NamedTuple):
    name: str
    place: str  # of the loop
    remedy: Remedy
    fault: str = ""  # these two only for OTHER
    line: str = ""


class Findings:
    def __init__(self, speaks: bool) -> None:
        self._speaks = speaks  # of several ranks, only one does
        self._all: dict[str, Finding] = {}
        self._told: set[str] = set()
        self.ignored: set[str] = set()
        self.run_names: dict[str, str] = {}  # by the place of a loop, what the run is called there

    def add(self, key: str, finding: Finding) -> None:
        self._all.setdefault(key, finding)

    def withdraw(self, key: str) -> None:
        self._all.pop(key, None)

    def is_ignored(self, name: str) -> bool:
        return any(f"{name}.".startswith(f"{each}.") for each in self.ignored)

    def standing(self) -> dict[str, Finding]:
        return {key: each for key, each in self._all.items() if not self.is_ignored(each.name)}

    def lines(self) -> list[str]:
        return _lines(list(self.standing().values()), self.run_names)

    def say(self, text: str) -> None:
        """Warn, once, of something that has no line to paste."""
        if text not in self._told and self._speaks:
            log.warning(text)
        self._told.add(text)

    def tell(self) -> None:
        """Warn of those that are new."""
        new = {key: each for key, each in self.standing().items() if key not in self._told}
        if new and self._speaks:
            heading = f"a resume would not be exact{', for a further reason' if self._told else ''}"
            closing = "A name that a resume can do without may go into run.ignore(...) instead."
            log.warning(f"{heading}:", lines=[*_lines(list(new.values()), self.run_names), closing])
        self._told.update(new)


def _lines(findings: list[Finding], run_names: dict[str, str]) -> list[str]:
    groups: dict[tuple[Remedy, str], list[str]] = defaultdict(list)
    for each in findings:
        groups[each.remedy, each.place if each.remedy in (Remedy.CARRY, Remedy.IGNORE) else ""].append(
            each.name
        )
    lines = []
    for (remedy, place), names in groups.items():
        listed, quoted = ", ".join(names), ", ".join(f'"{name}"' for name in names)
        if remedy is Remedy.CARRY:
            lines.append(f"{listed}: kept between steps, and not saved. Above the loop at {place}, paste")
            lines.append(f"    {run_names.get(place, 'run')}.carry({quoted})")
        elif remedy is Remedy.IGNORE:
            lines.append(
                f"{listed}: not saved, which suits a clock reading. Above the loop at {place}, paste"
            )
            lines.append(f"    {run_names.get(place, 'run')}.ignore({quoted})")
        elif remedy is not Remedy.OTHER:
            value = "{}" if remedy is Remedy.LIST else "Pickled({})"
            entries = [f'"{name.removeprefix("self.")}": {value.format(name)},' for name in names]
            note = "" if remedy is Remedy.LIST else PICKLED_IMPORT
            lines.append(f"{listed}: changed by the loop, and not in the state. Add to the state{note}")
            lines.append(f"    {' '.join(entries)}")
    for each in findings:
        if each.remedy is Remedy.OTHER:
            lines.append(f"{each.name} at {each.place}: {each.fault}")
            line = re.sub(r"(?<![\w.])run(?=\.)", run_names.get(each.place, "run"), each.line)
            lines += [f"    {line}"] if line else []
    return lines
