"""Whether a process still exists, for whoever cannot see its lock."""

import contextlib
import os
from pathlib import Path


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


def is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, OverflowError):
        return False
    except PermissionError:  # another user's
        pass
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    return True
