"""The files of one checkpoint in a folder, and telling such a folder from a user's."""

import contextlib
import errno
import json
import os
import stat
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path

from stepkeeper._base import sync
from stepkeeper.checkpoint._errors import CheckpointError, DamagedCheckpointError
from stepkeeper.checkpoint._format import (
    CHECKPOINT_FORMAT,
    CHUNK_BYTES,
    MANIFEST_NAME,
    MAX_MANIFEST_BYTES,
    Buffers,
    OpenFile,
    damaged,
    read_manifest,
    read_start,
    starts_as_ours,
)
from stepkeeper.checkpoint._storage._lease import LOCK_NAME

_MAX_VECTORS = 1024  # what one `preadv` takes


class LocalFiles:
    """`CheckpointFiles` in the folder `parent / name`."""

    def __init__(self, parent: Path, name: str = ".") -> None:
        self.name, self.path = name, parent / name
        self.location = str(self.path)

    def identity(self) -> Hashable | None:
        try:
            status = self.path.lstat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_mtime_ns

    @contextlib.contextmanager
    def open(self, file: str) -> Iterator[OpenFile]:
        try:
            # A link could lead outside the checkpoint, and is refused.
            descriptor = os.open(self.path / file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise  # a fault of the machine, such as a permission, is no reason to give a checkpoint up
            raise damaged(
                self, f"{file} is {'a link' if error.errno == errno.ELOOP else 'missing'}"
            ) from None
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise damaged(self, f"{file} is not a regular file")
            yield _OpenFile(descriptor, status.st_size)
        finally:
            os.close(descriptor)

    def write(self, file: str, offset: int, chunks: Iterable[Buffers]) -> None:
        descriptor = os.open(self.path / file, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            for chunk in chunks:
                start = offset
                for view in chunk:
                    while view:
                        written = os.pwrite(descriptor, view, offset)
                        view, offset = view[written:], offset + written
                if offset - start == CHUNK_BYTES and hasattr(os, "posix_fadvise"):
                    # On Linux this starts the disk on these pages now, instead of at the sync.
                    os.posix_fadvise(descriptor, start, CHUNK_BYTES, os.POSIX_FADV_DONTNEED)
        finally:
            os.close(descriptor)

    def sync(self, files: Iterable[str]) -> None:
        sync(*(self.path / file for file in files), self.path)


class _OpenFile:
    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor, self.size = descriptor, size

    def read_into(self, offset: int, buffers: Buffers) -> bool:
        views = buffers[::-1]
        while views:
            count = os.preadv(self._descriptor, views[: -_MAX_VECTORS - 1 : -1], offset)
            if not count:
                return False
            offset += count
            while views and count >= len(views[-1]):
                count -= len(views.pop())
            if count:
                views[-1] = views[-1][count:]
        return True


def is_our_tensor_file(path: Path) -> bool:
    if path.suffix != ".safetensors":
        return False
    try:
        with LocalFiles(path.parent).open(path.name) as opened:
            return starts_as_ours(opened)
    except DamagedCheckpointError:  # it is gone, or is no regular file
        return False


def our_files(folder: Path) -> list[str]:
    try:
        return [file.file for file in read_manifest(LocalFiles(folder)).files]
    except DamagedCheckpointError:
        return [path.name for path in folder.iterdir() if is_our_tensor_file(path)]


def has_foreign_manifest(folder: Path) -> bool:
    """Whole JSON that is nothing like ours. Damage cuts a manifest short, or changes a little of it."""
    try:
        with LocalFiles(folder).open(MANIFEST_NAME) as opened:
            if CHECKPOINT_FORMAT.encode() in read_start(opened, 100) or opened.size > MAX_MANIFEST_BYTES:
                return False
            content = json.loads(read_start(opened, opened.size))
    except (DamagedCheckpointError, ValueError, RecursionError):
        return False
    return isinstance(content, dict) and bool(content) and not {"checksum", "state"} <= content.keys()


def holds_a_checkpoint(folder: Path) -> bool:
    """False for a folder of the user's files. True for one that has lost its manifest, or everything."""
    try:
        if os.path.lexists(folder / MANIFEST_NAME) and not has_foreign_manifest(folder):
            return True
        paths = list(folder.iterdir())
        return not paths or any(map(is_our_tensor_file, paths))
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:
        return True  # whoever needs this one meets the error again, and the others are not delayed by it


def is_a_checkpoint(path: Path) -> bool:
    """A directory may hold a user's manifest.json, or weights that were copied out of a checkpoint."""
    if not os.path.lexists(path / MANIFEST_NAME) or (path / LOCK_NAME).exists():
        return False
    return holds_a_checkpoint(path)


def refuse_to_write_inside(path: Path) -> None:
    if is_a_checkpoint(path):
        raise CheckpointError(
            f"{str(path)!r} is one checkpoint, which can only be restored: to save, pass another folder"
        )
