"""A place for files that needs no disk, where a test is not about the disk."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

MEMORY = "/dev/shm"


@contextlib.contextmanager
def folder_in_memory():
    """It is deleted afterwards. It is on the disk after all if there is no such memory, or too little."""
    has_room = os.access(MEMORY, os.W_OK) and shutil.disk_usage(MEMORY).free > 1 << 30
    with tempfile.TemporaryDirectory(dir=MEMORY if has_room else None, ignore_cleanup_errors=True) as folder:
        yield Path(folder).resolve()
