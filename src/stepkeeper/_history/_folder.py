"""The files of a run, apart from its checkpoints.

metrics.jsonl, tensorboard/          what was logged
metrics/                             in a bucket, the segments that stand for metrics.jsonl
stats/history.json                   the attempts before the newest
stats/closing-row.json               what was logged after the loop, for a run that is extended
stats/sink-NAME.json                 the run's id for a sink, and the first step that it has not had
stats/trainer-settings.json          those with which a trainer began
stats/attempt-N/rank-R.json, .binpb  a rank's totals, and its newest records
stats/attempt-N/.TOKEN               shows each rank that this is still the folder which it entered
trainer/                             the checkpoints of a trainer that owns the loop
requests/                            what `stepkeeper save` and `stop` ask of the live attempt
rewound-metrics-N.jsonl              rows that a rewind replaced
earlier-run-N/                       the files of a run whose checkpoints were taken away
"""

import json
import math
import os
import re
from pathlib import Path
from typing import Any

import msgspec

from stepkeeper._base import MALFORMED, remove_path, too_new, write_atomically
from stepkeeper.checkpoint import RUN_SUBFOLDER, FolderStorage, Storage, refuse_as_run_folder

FORMAT = "stepkeeper-run"
RUN_FORMAT_VERSION = 1  # of everything above


class RunFolderError(ValueError):
    """A file of a run cannot be read."""


class LaterFormatError(RunFolderError):
    """A newer stepkeeper wrote it."""


class RunFolder:
    """Its files are read and written as paths. A run in a bucket has working copies at those."""

    is_remote = False
    piece_bytes = math.inf  # a log goes on in a new file once it has this size

    def __init__(self, path: Path) -> None:
        self.path, self.location = path, str(path)
        self.storage: Storage = FolderStorage(path / RUN_SUBFOLDER)
        self.metrics = path / "metrics.jsonl"
        self.segments = path / "metrics"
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

    def cursor(self, sink: str) -> Path:
        return self.stats / f"sink-{sink}.json"

    def attempt_numbers(self) -> list[int]:
        found = (re.fullmatch(r"attempt-([0-9]+)", path.name) for path in self.stats.glob("attempt-*"))
        return sorted(int(match[1]) for match in found if match)

    def name(self, path: Path) -> str:
        """Where the user finds that file."""
        return str(path)

    def require(self) -> None:
        if not self.path.is_dir():
            fault = "is not a folder" if self.path.exists() else "does not exist"
            raise RunFolderError(f"{self.location!r} {fault}")

    def refuse_if_not_for_a_run(self) -> None:
        refuse_as_run_folder(self.path)

    def refresh(self) -> None:
        """Learn which files there are, and `fetch` the history and rank 0's totals."""

    def fetch(self, *paths: Path) -> None:
        """Have those of them that exist ready to be read."""

    def files_in(self, folder: Path) -> list[Path]:
        return sorted(folder.glob("*"))

    def has(self, path: Path) -> bool:
        return path.exists()

    def remove(self, path: Path) -> None:
        remove_path(path)

    def move(self, path: Path, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)

    def leave_request(self, path: Path) -> None:
        path.touch()

    def is_waiting(self, request: Path) -> bool:
        return request.exists()

    def enter(self, number: int, token: str, rank: int, ranks: int) -> None:
        """On each rank of the attempt that rank 0 has begun: from now on, `send` every few seconds."""

    def send(self, with_records: bool = True) -> None:
        """Have what was written outlive this machine. The records for the trace can wait."""

    def catch_up(self, changed: Path, claim_token: str) -> None:
        """`send`, for a process that has died. Raises if the run has been deleted, or has a successor.

        Only rank 0 has a `claim_token`. The others write nothing that a successor would.
        """
        changed.stat()

    def close(self, keeps_scratch: bool) -> None:
        """After the last `send`."""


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
