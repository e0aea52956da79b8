"""What an attempt logged after its last checkpoint and outside any step, such as a score after the loop.

No checkpoint holds these values, and in metrics.jsonl they look like those of a step that failed.
"""

from typing import Any, TypedDict

from stepkeeper._history._folder import RunFolder, RunFolderError, read_json, write_json
from stepkeeper._history._metrics_file import Row, spelled, unspelled


class _Stored(TypedDict):
    row: dict[str, Any]


def read_closing_row(folder: RunFolder) -> Row | None:
    """None if the folder does not say, as one of release 0.1 does not."""
    try:
        row: Row = unspelled(read_json(folder.closing_row, _Stored)["row"])
    except (FileNotFoundError, RunFolderError):
        return None
    return row if type(row.get("step")) is int else None


def write_closing_row(folder: RunFolder, row: Row) -> None:
    write_json(folder.closing_row, {"row": spelled(row)})
