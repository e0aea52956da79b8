"""The files of a run, apart from its checkpoints.

metrics.jsonl, tensorboard/          what was logged
stats/history.json                   the attempts before the newest
stats/closing-row.json               what was logged after the loop, for a run that is extended
stats/attempt-N/rank-R.json, .binpb  a rank's totals, and its newest records
stats/attempt-N/.TOKEN               shows each rank that this is still the folder which it entered
requests/                            what `stepkeeper save` and `stop` ask of the live attempt
rewound-metrics-N.jsonl              rows that a rewind replaced
earlier-run-N/                       the files of a run whose checkpoints were taken away
"""

import json
import os
import re
from pathlib import Path
from typing import Any

import msgspec

from stepkeeper._base import MALFORMED, too_new, write_atomically
from stepkeeper.checkpoint import RUN_SUBFOLDER

FORMAT = "stepkeeper-run"
RUN_FORMAT_VERSION = 1  # of everything above


class RunFolderError(ValueError):
    """A file of a run cannot be read."""


class LaterFormatError(RunFolderError):
    """A newer stepkeeper wrote it."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / RUN_SUBFOLDER
        self.metrics = path / "metrics.jsonl"
        self.tensorboard = path / "tensorboard"
        self.requests = path / "requests"
        self.stats = path / "stats"
        self.closing_row = self.stats / "closing-row.json"
        self.history = self.stats / "history.json"

    def attempt(self, number: int) -> Path:
        return self.stats / f"attempt-{number}"

    def token(self, number: int, token: str) -> Path:
        return self.attempt(number) / f".{token}"

    def totals(self, number: int, rank: int) -> Path:
        return self.attempt(number) / f"rank-{rank}.json"

    def records(self, number: int, rank: int) -> Path:
        return self.attempt(number) / f"rank-{rank}.binpb"

    def attempt_numbers(self) -> list[int]:
        found = (re.fullmatch(r"attempt-([0-9]+)", path.name) for path in self.stats.glob("attempt-*"))
        return sorted(int(match[1]) for match in found if match)


def require_folder(path: Path) -> None:
    if not path.is_dir():
        raise RunFolderError(f"{str(path)!r} {'is not a folder' if path.exists() else 'does not exist'}")


def write_json(path: Path, content: dict[str, Any]) -> None:
    text = json.dumps({"format": FORMAT, "version": RUN_FORMAT_VERSION, **content}, allow_nan=False)
    write_atomically(path, text.encode())


def read_json[T](path: Path, kind: type[T]) -> T:
    """The file as a `kind`, by the annotations of its fields. Other classes need a `from_json`."""
    try:
        content = json.loads(path.read_bytes())
        is_ours, version = content["format"] == FORMAT, int(content["version"])
        if is_ours and version <= RUN_FORMAT_VERSION:
            return msgspec.convert(content, kind, dec_hook=lambda other, value: other.from_json(value))
    except MALFORMED as error:
        raise RunFolderError(f"{os.fspath(path)!r} is damaged ({error!r:.200})") from None
    if not is_ours:
        raise RunFolderError(f"{os.fspath(path)!r} is not a record of a run")
    raise LaterFormatError(f"{os.fspath(path)!r} {too_new(version, RUN_FORMAT_VERSION)}")
