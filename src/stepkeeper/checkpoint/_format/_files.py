"""The files of one checkpoint, as the format needs them of any storage."""

from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager
from typing import Protocol

from stepkeeper.checkpoint._errors import DamagedCheckpointError

MANIFEST_NAME = "manifest.json"
# Each file has one checksum per this many bytes, so that all cores can share the work, and each
# chunk is hashed while it is still in the cache.
CHUNK_BYTES = 2 << 20

Buffers = list[memoryview]


class OpenFile(Protocol):
    size: int

    def read_into(self, offset: int, buffers: Buffers) -> bool:
        """Fill `buffers` from `offset` on, or return False if the file ends first. Threads may share it."""


class CheckpointFiles(Protocol):
    name: str  # what `Storage.files` takes, on any rank
    location: str  # a path or a URL

    def identity(self) -> Hashable | None:
        """Changes when the checkpoint is replaced, and is None once it is deleted."""

    def open(self, file: str) -> AbstractContextManager[OpenFile]:
        """Raises DamagedCheckpointError if it is missing, and OSError for a fault of the storage."""

    def write(self, file: str, offset: int, chunks: Iterable[Buffers]) -> None:
        """Write `chunks` end to end from `offset` on. Other threads may be writing other ranges."""

    def sync(self, files: Iterable[str]) -> None:
        """Make written files durable."""


def read_start(opened: OpenFile, size: int) -> bytearray:
    data = bytearray(min(size, opened.size))
    opened.read_into(0, [memoryview(data)])
    return data


def damaged(files: CheckpointFiles, cause: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"the checkpoint {files.location!r} is damaged: {cause}")
