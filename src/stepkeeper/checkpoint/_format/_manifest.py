"""manifest.json: what a checkpoint holds, and the checksums that prove it whole."""

import errno
import json
import math
import os
import re
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from stepkeeper._frameworks._dtypes import DTYPES
from stepkeeper.checkpoint._errors import CheckpointError, DamagedCheckpointError
from stepkeeper.checkpoint._snapshot._arena import nbytes_of

NAME = "manifest.json"
FORMAT = "stepkeeper-checkpoint"
VERSION = 1
MAX_BYTES = 1 << 30
_MAX_AXES = 64

# The name under which a checkpoint of a Run holds the run's own state.
RUN_STATE_NAME = "stepkeeper"

# Each file has one checksum per this many bytes, so that all cores can share the work, and each
# chunk is hashed while it is still in the cache.
CHUNK_BYTES = 2 << 20

# The long lists come last, from here on, so that the head can be parsed without them.
_LISTS = ',\n"files": ['

_FILE_NAME = re.compile(r"[\w-][\w.-]{0,200}\.safetensors", re.ASCII)


@dataclass(frozen=True, eq=False)
class File:
    """One safetensors file: arrays of one name, for the listed ranks or, with None, for all."""

    file: str
    name: str
    ranks: list[int] | None
    size: int
    checksums: list[str]
    arrays: list[Any]  # in the file's order: [key, dtype, shape], and for a shard [whole shape, offsets]


@dataclass(frozen=True, eq=False)
class Tree:
    """The structure and plain values of one name, for the listed ranks or, with None, for all."""

    name: str
    ranks: list[int] | None
    tree: Any


class KeepReason(NamedTuple):
    """A reason to keep the checkpoint of `step`. The best has the rule that chose it."""

    step: int
    why: str
    metric: str = ""
    mode: str = ""


class NotFinite(NamedTuple):
    """An array that holds infinity (`worst` is 1) or NaN (2)."""

    name: str
    key: str
    element: str
    worst: int


class Divergence(NamedTuple):
    array: str
    value: str  # "NaN" or "infinity"
    since: int  # the step of the first checkpoint that had diverged
    sound_step: int  # of the last one that had not


@dataclass(frozen=True)
class Manifest:
    step: int
    time: float
    ranks: int
    metrics: dict[str, float]
    files: list[File]
    state: list[Tree]
    # None in a checkpoint of release 0.1, which recorded neither.
    kept: list[KeepReason] | None = None
    not_finite: list[NotFinite] | None = None
    diverged: Divergence | None = None

    def to_bytes(self) -> bytes:
        metrics = {
            name: value if math.isfinite(value) else str(value) for name, value in self.metrics.items()
        }
        head = {"step": self.step, "time": self.time, "ranks": self.ranks, "metrics": metrics}
        head |= {"kept": self.kept, "not_finite": self.not_finite, "diverged": self.diverged}
        # Part by part, since each call holds the GIL throughout.
        files, state = (
            ",\n".join(_dumps(vars(part)) for part in parts) for parts in (self.files, self.state)
        )
        body = f'{json.dumps(head)[1:-1]}{_LISTS}\n{files}\n],\n"state": [\n{state}\n]}}\n'.encode()
        data = _first_line(body) + body
        if len(data) > MAX_BYTES:
            raise CheckpointError("the state's plain values take over 1 GiB: keep them in arrays or bytes")
        return data


def _dumps(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), check_circular=False)


def _first_line(body: bytes) -> bytes:
    checksum = xxhash.xxh3_128_hexdigest(body)
    return f'{{"format": "{FORMAT}", "version": {VERSION}, "checksum": "{checksum}",\n'.encode()


def open_inside(folder: Path, name: str) -> tuple[int, int]:
    """The descriptor and size of a regular file in `folder`. A link could lead outside, and is refused."""
    try:
        descriptor = os.open(folder / name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            raise  # a fault of the machine, such as a permission, is no reason to give a checkpoint up
        raise damaged(folder, f"{name} is {'a link' if error.errno == errno.ELOOP else 'missing'}") from None
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        os.close(descriptor)
        raise damaged(folder, f"{name} is not a regular file")
    return descriptor, status.st_size


def damaged(folder: Path, cause: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"the checkpoint {str(folder)!r} is damaged: {cause}")


def read_manifest(folder: Path) -> Manifest:
    return _decode(folder, _read_bytes(folder), with_lists=True)


def read_head(folder: Path) -> Manifest:
    """The manifest, checked whole, but perhaps without `files` and `state`, which are slow to parse."""
    return _decode(folder, _read_bytes(folder), with_lists=False)


def _read_bytes(folder: Path) -> bytes:
    descriptor, size = open_inside(folder, NAME)
    with open(descriptor, "rb") as file:
        if size > MAX_BYTES:
            raise damaged(folder, f"{NAME} is larger than 1 GiB")
        return file.read()


def _decode(folder: Path, data: bytes, with_lists: bool) -> Manifest:
    first_line, newline, body = data.partition(b"\n")
    is_intact = first_line + newline == _first_line(body)
    if is_intact and not with_lists and (lists := data.find(_LISTS.encode())) >= 0:
        data = data[:lists] + b', "files": [], "state": []}'
    try:
        content = json.loads(data)
        # The version comes before the checksum: a later format may be checked in another way.
        if content["format"] == FORMAT and content["version"] > VERSION:
            raise CheckpointError(
                f"the checkpoint {str(folder)!r} has format version {content['version']}, and this "
                f"stepkeeper reads up to version {VERSION}: upgrade stepkeeper"
            )
        if not is_intact:
            raise damaged(folder, f"{NAME} does not match its checksum")
        return _parse(content)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise damaged(folder, f"{NAME} is cut short or malformed ({error!s:.200})") from None


def _parse(content: Any) -> Manifest:
    metrics = {name: float(value) for name, value in content["metrics"].items()}
    files, state = [File(**each) for each in content["files"]], [Tree(**each) for each in content["state"]]
    kept, not_finite, diverged = (content.get(name) for name in ("kept", "not_finite", "diverged"))
    manifest = Manifest(
        content["step"],
        float(content["time"]),
        content["ranks"],
        metrics,
        files,
        state,
        None if kept is None else [_record(KeepReason, row) for row in kept],
        None if not_finite is None else [_record(NotFinite, row) for row in not_finite],
        None if diverged is None else _record(Divergence, diverged),
    )
    _require(_are_counts([manifest.step, manifest.ranks]) and manifest.ranks > 0, "step or ranks")
    parts: list[File | Tree] = [*files, *state]
    for part in parts:
        _require(type(part.name) is str and (part.ranks is None or _are_counts(part.ranks)), "name or ranks")
    for file in files:
        _check_file(file)
    _require(len({file.file for file in files}) == len(files), "list of files")
    return manifest


def _record(kind: Any, row: Any) -> Any:
    record = kind(*row)
    _require(list(map(type, record)) == list(kind.__annotations__.values()), kind.__name__)
    return record


def _check_file(file: File) -> None:
    _require(bool(_FILE_NAME.fullmatch(file.file)), f"file name {file.file!r}")
    _require(type(file.checksums) is list and type(file.arrays) is list, "file")
    for key, dtype, shape, *shard in file.arrays:
        _require(type(key) is str and dtype in DTYPES, "array")
        _require(_are_counts(shape) and len(shape) <= _MAX_AXES, "shape")
        if shard:
            whole, offsets = shard
            _require(_are_counts(whole + offsets) and len(whole) == len(offsets) == len(shape), "shard")
    _require(_are_counts([file.size]) and data_bytes(file) < file.size, "size")
    _require(len(file.checksums) == -(-file.size // CHUNK_BYTES), "number of checksums")


def data_bytes(file: File) -> int:
    return sum(nbytes_of(array[1], array[2]) for array in file.arrays)


def _are_counts(values: Any) -> bool:
    return type(values) is list and all(type(value) is int and 0 <= value < 2**63 for value in values)


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"bad {what}")
