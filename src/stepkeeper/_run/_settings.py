"""Telling the user when a resume undoes an edit to a setting, such as an optimizer's learning rate."""

from collections.abc import Mapping
from typing import Any

from stepkeeper._base import log
from stepkeeper._frameworks import Settings, adapters


def settings_of(state: Mapping[str, Any]) -> dict[str, Settings]:
    found = ((name, adapter.settings_of(value)) for name, value in state.items() for adapter in adapters())
    return {name: settings for name, settings in found if settings}


def report_overridden(
    written: Mapping[str, Settings], first: Mapping[str, Settings], restored: Mapping[str, Settings]
) -> None:
    """`written` is what the program has built now, and `first` what it built when the run began."""
    for name, settings in written.items():
        changes: dict[str, None] = {}
        for key, value in settings.items():
            saved = restored.get(name, {}).get(key, value)
            # One that only training has moved was not edited.
            if saved != value and first.get(name, {}).get(key) != value:
                changes[f"{key[1]} is {saved!r}, not {value!r}"] = None
        if changes:
            advice = "To change a setting, do so inside the `with` block"
            log.warning(f"{name!r} goes on as it was saved: {'; '.join(changes)}. {advice}")
