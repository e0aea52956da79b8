"""The files of one checkpoint in a folder, and telling such a folder from a user's."""

import contextlib
import errno
import os
import stat
from collections.abc import Hashable, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path

from stepkeeper._base import CORES, in_parallel, sync
from stepkeeper.checkpoint._errors import DamagedCheckpointError
from stepkeeper.checkpoint._format import (
    CHUNK_BYTES,
    MANIFEST_NAME,
    Buffers,
    CheckpointFiles,
    File,
    Manifest,
    Pieces,
    Written,
    check_checksums,
    checksum_of,
    chunks_of,
    damaged,
    is_ours,
    read_manifest,
)

from ._lease import LOCK_NAME
from ._refusals import one_checkpoint_error

_MAX_VECTORS = 1024  # what one `preadv` takes
# Writing leaves most cores to training.
_WRITERS = min(max(CORES // 2, 1), 8)
# Chunks written per opening of a file, since closing one flushes it on a network file system.
_RUN = 32


class LocalFiles:
    """`CheckpointFiles` in the folder `parent / name`."""

    is_remote = False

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
    def open(self, path: str) -> Iterator[_OpenFile]:
        try:
            # A link could lead outside the checkpoint, and is refused.
            descriptor = os.open(self.path / path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise  # a fault of the machine, such as a permission, is no reason to give a checkpoint up
            fault = "a link" if error.errno == errno.ELOOP else "missing"
            if path.startswith("../"):
                fault += (
                    "; a step that was copied from a bucket needs the earlier ones that it shares files with"
                )
            raise damaged(self, f"{path} is {fault}") from None
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise damaged(self, f"{path} is not a regular file")
            yield _OpenFile(descriptor, status.st_size)
        finally:
            os.close(descriptor)

    def write(self, contents: Mapping[str, Pieces]) -> list[Written]:
        chunks = {name: chunks_of(pieces) for name, pieces in contents.items()}
        runs = [
            (name, at, each[at : at + _RUN])
            for name, each in chunks.items()
            for at in range(0, len(each), _RUN)
        ]
        checksums = chain.from_iterable(in_parallel(lambda run: self._write_run(*run), runs, _WRITERS))
        return [Written([next(checksums) for _ in each]) for each in chunks.values()]

    def share(self, earlier: CheckpointFiles, file: File, name: str) -> Written | None:
        """A hard link, so that each checkpoint's folder is whole by itself."""
        link = self.path / name
        link.unlink(missing_ok=True)  # of a rescue that was cut short
        try:
            os.link(Path(earlier.location, file.path), link, follow_symlinks=False)
        except OSError:  # the file system has no links, or the file has gone
            return None
        try:
            # Nothing but reading it shows what a failing disk has done to it.
            check_checksums(earlier, file)
        except (OSError, DamagedCheckpointError) as error:
            link.unlink()
            if isinstance(error, OSError):
                raise damaged(earlier, f"{file.path} cannot be read ({error})") from None
            raise
        return Written(file.checksums)

    def write_manifest(self, manifest: Manifest) -> None:
        self._write_run(MANIFEST_NAME, 0, [[memoryview(manifest.to_bytes())]])

    def sync(self, files: Iterable[str]) -> None:
        sync(*(self.path / file for file in files), self.path)

    def our_tensor_files(self) -> list[str]:
        return [name for name in os.listdir(self.path) if name != MANIFEST_NAME and is_ours(self, name)]

    def our_files(self) -> list[str]:
        try:
            return [file.path for file in read_manifest(self).files if "/" not in file.path]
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
            raise one_checkpoint_error(self.location)

    def _write_run(self, name: str, first: int, chunks: list[Buffers]) -> list[str]:
        """Write the chunks from the one numbered `first` on, and return their checksums."""
        offset, checksums = first * CHUNK_BYTES, []
        descriptor = os.open(self.path / name, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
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
                checksums.append(checksum_of(chunk))  # now, while the chunk is still in the cache
        finally:
            os.close(descriptor)
        return checksums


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
