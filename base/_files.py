"""Writing a file so that it is whole or absent."""

import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path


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
