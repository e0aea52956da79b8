"""Writing a file so that it is whole or absent, and making files durable."""

import ctypes
import errno
import os
import shutil
import stat
import uuid
from contextlib import suppress
from pathlib import Path

from ._threads import in_parallel

# What a file system answers that cannot sync a folder at all.
_NO_FOLDER_SYNC = (errno.EINVAL, errno.EBADF, errno.EOPNOTSUPP, errno.ENOSYS)
_MFD_CLOEXEC = 1


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Replace the contents of `path`; a reader, or a crash, finds the old bytes or the new."""
    if os.path.exists(path) and not os.path.isfile(path):
        Path(path).write_bytes(data)  # a pipe or a device is written to, never replaced
        return
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".stepkeeper-{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            with suppress(OSError):  # there is no old file, or the file system has no modes
                shutil.copymode(target, partial)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with suppress(OSError):
            partial.unlink()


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
