"""Users' text and their exceptions, made safe to store and to show."""

import contextlib
import traceback
from collections.abc import Iterable, Sequence

# What reading a record of the wrong shape raises.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


def storable(text: str) -> str:
    """`text` without lone surrogates, which protobuf and UTF-8 files refuse."""
    return text.encode("utf-8", "backslashreplace").decode()


def printable(text: str) -> str:
    """`text` on one line, with no character that a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def first_few(texts: Sequence[str], most: int, separator: str = ", ") -> str:
    """As in "a, b, and 3 more"."""
    shown = separator.join(texts[:most])
    if len(texts) > most:
        shown += f", and {len(texts) - most:,} more"
    return shown


def describe(error: BaseException) -> str:
    """The type and message of `error`, also when its `__str__` raises."""
    try:
        message = str(error)
    except Exception:
        message = "<unprintable>"
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def format_error(error: BaseException) -> str:
    return "".join(traceback.format_exception(type(error), error, error.__traceback__)).rstrip()


def add_notes(error: BaseException, notes: Iterable[str]) -> None:
    """Attach the notes that `error` does not carry yet."""
    present = set(getattr(error, "__notes__", ()))
    fresh = [note for note in notes if note not in present]
    if fresh:
        # Not add_note, which a frozen dataclass refuses.
        with contextlib.suppress(TypeError):
            vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), *fresh]
