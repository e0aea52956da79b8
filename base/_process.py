"""Telling whether another process still exists, and ending this one at once."""

import contextlib
import os
import sys
from pathlib import Path
from typing import NoReturn


def boot_id() -> str:
    """Tells apart machines that have one host name. Empty except on Linux."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


def pid_space() -> str:
    """Tells apart the containers of a machine too. Empty except on Linux."""
    with contextlib.suppress(OSError):
        return boot_id() + str(Path("/proc/self/ns/pid").readlink())
    return ""


def process_exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError, OverflowError:
        return False
    except PermissionError:  # another user's
        pass
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    return True


def exit_now(status: int) -> NoReturn:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
