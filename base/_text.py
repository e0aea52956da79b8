"""Users' text, made safe to store and to show."""


def storable(text: str) -> str:
    """`text` without lone surrogates, which protobuf and UTF-8 files refuse."""
    return text.encode("utf-8", "backslashreplace").decode()


def printable(text: str) -> str:
    """`text` on one line, with no character that a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
