"""Writing a file so that it is whole or absent, and making files durable."""

import ctypes
import errno
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ._threads import in_parallel

# What a file system answers that cannot sync a folder at all.
_NO_FOLDER_SYNC = (errno.EINVAL, errno.EBADF, errno.EOPNOTSUPP, errno.ENOSYS)
_MFD_CLOEXEC = 1


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that replaces `path` when the block ends. A reader or a crash finds the old or the new."""
    if os.path.exists(path) and not os.path.isfile(path):
        with open(path, "wb") as device:  # a pipe or a device is written to, never replaced
            yield device
        return
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".stepkeeper-{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            with suppress(OSError):  # there is no old file, or the file system has no modes
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(partial)):  # it is of another file
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with suppress(OSError):
            partial.unlink()


def remove_path(path: Path) -> None:
    """A file, or as much of a folder as can be removed. A missing one is no error."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def sync(*paths: Path) -> None:
    """Make files and folders durable: all at once, so that they can share one flush of the disk."""
    in_parallel(_sync, paths, 8)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _NO_FOLDER_SYNC or not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise
    finally:
        os.close(descriptor)


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def too_new(version: int, newest_known: int) -> str:
    """What to say of a file in a later format, after its name."""
    known = f"this stepkeeper reads up to version {newest_known}"
    return f"has format version {version}, and {known}: upgrade stepkeeper"


def anonymous_file(name: str) -> int:
    """The descriptor of a file in memory, on Linux. Portable builds of Python lack `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), name)
    return descriptor
