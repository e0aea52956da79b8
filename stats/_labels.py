"""`timeline_label`, which also carries what the schema has no field for."""

import re

from stepkeeper._base import printable

_NOTES = re.compile(r"(?:dropped=(\d{1,20})(?:, )?)?(error(?:, )?)?(?:missed=(\d{1,20}))?\)")


def label(name: str, dropped: int = 0, failed: bool = False, missed: int = 0) -> str:
    """`name = name(notes)`: TensorFlow's Timeline takes the middle part for the slice's title."""
    notes = {f"dropped={dropped}": dropped, "error": failed, f"missed={missed}": missed}
    return f"{_head(name)}{', '.join(note for note, applies in notes.items() if applies)})"


def notes(name: str, text: str) -> tuple[int, bool, int] | None:
    """The `dropped`, `failed` and `missed` that `label` was given, or None for another program's label."""
    head = _head(name)
    match = text.startswith(head) and _NOTES.fullmatch(text, len(head))
    return (int(match[1] or 0), bool(match[2]), int(match[3] or 0)) if match else None


def _head(name: str) -> str:
    return f"{printable(name)} = {printable(name)}("
