"""The files of one checkpoint in a folder, and telling such a folder from a user's."""

import contextlib
import errno
import os
import stat
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path

from stepkeeper._base import sync
from stepkeeper.checkpoint._errors import CheckpointError, DamagedCheckpointError
from stepkeeper.checkpoint._format import CHUNK_BYTES, MANIFEST_NAME, damaged, is_ours, read_manifest

from ._lease import LOCK_NAME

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
    def open(self, file: str) -> Iterator[_OpenFile]:
        try:
            # A link could lead outside the checkpoint, and is refused.
            descriptor = os.open(self.path / file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise  # a fault of the machine, such as a permission, is no reason to give a checkpoint up
            fault = "a link" if error.errno == errno.ELOOP else "missing"
            raise damaged(self, f"{file} is {fault}") from None
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise damaged(self, f"{file} is not a regular file")
            yield _OpenFile(descriptor, status.st_size)
        finally:
            os.close(descriptor)

    def write(self, file: str, offset: int, chunks: Iterable[list[memoryview]]) -> None:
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

    def our_tensor_files(self) -> list[str]:
        return [name for name in os.listdir(self.path) if name != MANIFEST_NAME and is_ours(self, name)]

    def our_files(self) -> list[str]:
        try:
            return [file.file for file in read_manifest(self).files]
        except DamagedCheckpointError:
            return self.our_tensor_files()

    def holds_a_checkpoint(self) -> bool:
        """False for a folder of the user's files. True for one that has lost its manifest, or everything."""
        try:
            if os.path.lexists(self.path / MANIFEST_NAME) and is_ours(self, MANIFEST_NAME):
                return True
            return not os.listdir(self.path) or bool(self.our_tensor_files())
        except FileNotFoundError, NotADirectoryError:
            return False
        except OSError:
            return True  # whoever needs this one meets the error again, and the others are not delayed by it

    def is_one_checkpoint(self) -> bool:
        """A directory of checkpoints may hold a user's manifest.json, or weights copied out of one."""
        is_directory = not os.path.lexists(self.path / MANIFEST_NAME) or (self.path / LOCK_NAME).exists()
        return not is_directory and self.holds_a_checkpoint()

    def refuse_to_write_inside(self) -> None:
        if self.is_one_checkpoint():
            advice = "can only be restored: to save, pass another folder"
            raise CheckpointError(f"{self.location!r} is one checkpoint, which {advice}")


class _OpenFile:
    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor, self.size = descriptor, size

    def read_into(self, offset: int, buffers: list[memoryview]) -> bool:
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
