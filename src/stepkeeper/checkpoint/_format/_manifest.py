"""manifest.json: what a checkpoint holds, and the checksums that prove it whole."""

import json
import math
import re
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import msgspec
import xxhash

from stepkeeper._base import LARGEST_COUNT, MALFORMED, too_new
from stepkeeper._frameworks import DTYPES, nbytes_of
from stepkeeper.checkpoint._errors import CheckpointError

from ._files import CHUNK_BYTES, MANIFEST_NAME, CheckpointFiles, damaged, read_start

CHECKPOINT_FORMAT = "stepkeeper-checkpoint"
VERSION = 1
MAX_MANIFEST_BYTES = 1 << 30
_MAX_AXES = 64

# The long lists come last, from here on, so that the head can be parsed without them.
_LISTS = ',\n"files": ['

_FILE_NAME = re.compile(r"[\w-][\w.-]{0,200}\.safetensors", re.ASCII)

Count = Annotated[int, msgspec.Meta(ge=0, le=LARGEST_COUNT)]


class _ArrayRow(NamedTuple):
    key: str
    dtype: str
    shape: tuple[Count, ...]
    whole: tuple[Count, ...] = ()  # only a shard has these two
    offsets: tuple[Count | tuple[tuple[Count, Count], ...], ...] = ()


@dataclass(frozen=True, eq=False)
class File:
    """One safetensors file: arrays of one name, for the listed ranks or, with None, for all."""

    file: str
    name: str
    ranks: list[Count] | None
    size: Count
    checksums: list[str]
    arrays: list[Any]  # in the file's order, each a list of the fields of `_ArrayRow`


@dataclass(frozen=True, eq=False)
class Tree:
    """The structure and plain values of one name, for the listed ranks or, with None, for all."""

    name: str
    ranks: list[Count] | None
    tree: Any


class Mesh(NamedTuple):
    """Arrays that are sharded over only some ranks. Other ranks may have other arrays under these keys."""

    name: str
    ranks: list[Count]
    keys: list[str]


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
    step: Count
    time: float
    ranks: Count
    metrics: dict[str, float]
    files: list[File]
    state: list[Tree]
    # None in a checkpoint of release 0.1, which recorded neither.
    kept: list[KeepReason] | None = None
    not_finite: list[NotFinite] | None = None
    diverged: Divergence | None = None
    meshes: list[Mesh] = field(default_factory=list)
    rescued: bool = False  # written after a crash, and not at the program's own wish

    def to_bytes(self) -> bytes:
        metrics = {name: each if math.isfinite(each) else str(each) for name, each in self.metrics.items()}
        head = {"step": self.step, "time": self.time, "ranks": self.ranks, "metrics": metrics}
        head |= {"kept": self.kept, "not_finite": self.not_finite, "diverged": self.diverged}
        if self.rescued:
            head["rescued"] = True
        # Each part is dumped by itself, since a call holds the GIL throughout.
        files = ",\n".join(_dumps(vars(file)) for file in self.files)
        state = ",\n".join(_dumps(vars(tree)) for tree in self.state)
        meshes = f',\n"meshes": {_dumps(self.meshes)}' if self.meshes else ""
        body = f'{json.dumps(head)[1:-1]}{_LISTS}\n{files}\n],\n"state": [\n{state}\n]{meshes}}}\n'.encode()
        data = _first_line(body) + body
        if len(data) > MAX_MANIFEST_BYTES:
            raise CheckpointError("the state's plain values take over 1 GiB: keep them in arrays or bytes")
        return data


def _dumps(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), check_circular=False)


def _first_line(body: bytes | bytearray) -> bytes:
    checksum = xxhash.xxh3_128_hexdigest(body)
    return f'{{"format": "{CHECKPOINT_FORMAT}", "version": {VERSION}, "checksum": "{checksum}",\n'.encode()


def read_manifest(files: CheckpointFiles) -> Manifest:
    return _read(files, with_lists=True)


def read_head(files: CheckpointFiles) -> Manifest:
    """The manifest, checked whole, but perhaps without `files` and `state`, which are slow to parse."""
    return _read(files, with_lists=False)


def _read(files: CheckpointFiles, with_lists: bool) -> Manifest:
    with files.open(MANIFEST_NAME) as opened:
        if opened.size > MAX_MANIFEST_BYTES:
            raise damaged(files, f"{MANIFEST_NAME} is larger than 1 GiB")
        data = read_start(opened, opened.size)
    first_line, newline, body = data.partition(b"\n")
    is_intact = first_line + newline == _first_line(body)
    if is_intact and not with_lists and (lists := data.find(_LISTS.encode())) >= 0:
        data = data[:lists] + b', "files": [], "state": []}'
    try:
        content = json.loads(data)
        # The version comes before the checksum: a later format may be checked in another way.
        if content["format"] == CHECKPOINT_FORMAT and content["version"] > VERSION:
            raise CheckpointError(f"the checkpoint {files.location!r} {too_new(content['version'], VERSION)}")
        if not is_intact:
            raise damaged(files, f"{MANIFEST_NAME} does not match its checksum")
        return _parse(content)
    except MALFORMED as error:
        raise damaged(files, f"{MANIFEST_NAME} is cut short or malformed ({error!s:.200})") from None


def _parse(content: Any) -> Manifest:
    content["metrics"] = {name: float(value) for name, value in content["metrics"].items()}
    manifest = msgspec.convert(content, Manifest)
    _require(manifest.ranks > 0, "number of ranks")
    _require(len({file.file for file in manifest.files}) == len(manifest.files), "list of files")
    for file in manifest.files:
        _require(bool(_FILE_NAME.fullmatch(file.file)), f"file name {file.file!r}")
        for row, given in zip(msgspec.convert(file.arrays, list[_ArrayRow]), file.arrays, strict=True):
            _require(row.dtype in DTYPES and len(row.shape) <= _MAX_AXES, "array")
            _require(len(given) == 3 or (len(given) == 5 and _is_inside_whole(row)), "shard")
        _require(data_bytes(file) < file.size, "size")
        _require(len(file.checksums) == -(-file.size // CHUNK_BYTES), "number of checksums")
    return manifest


def _is_inside_whole(row: _ArrayRow) -> bool:
    if 0 in row.shape:  # as on a rank outside the mesh, which has no offsets
        return True
    for size, whole, at in zip(row.shape, row.whole, row.offsets, strict=True):
        runs = [(at, size)] if isinstance(at, int) else at
        edges = [edge for start, length in runs for edge in (start, start + length)]
        if sum(length for _, length in runs) != size or edges != sorted(edges) or edges[-1] > whole:
            return False
    return True


def data_bytes(file: File) -> int:
    return sum(nbytes_of(array[1], array[2]) for array in file.arrays)


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"bad {what}")
