"""How much more memory this process can take before it, or a neighbour, is killed for it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from stepkeeper._base import import_lock


class _Controller(NamedTuple):
    """The files of one version of cgroups."""

    mount: str
    limits: tuple[str, ...]
    usage: str
    cache: tuple[str, ...]  # the lines of memory.stat whose pages the kernel can take back


# By the name in /proc/self/cgroup, which is empty in version 2.
_CONTROLLERS = {
    "": _Controller("", ("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file")),
    "memory": _Controller(
        "memory",
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
}


def spare_bytes(root: Path = Path("/")) -> int:
    """This rank's share of what the machine has available, within the limits of its cgroups."""
    with import_lock:
        import psutil  # imported late: a run that only saves never asks

    ranks_here = os.environ.get("LOCAL_WORLD_SIZE", "")
    spare: int = min([psutil.virtual_memory().available, *_room_in_cgroups(root)])
    return max(spare, 0) // max(int(ranks_here) if ranks_here.isdecimal() else 1, 1)


def _room_in_cgroups(root: Path) -> Iterator[int]:
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, names, path = line.split(":", 2)
        for controller in filter(None, map(_CONTROLLERS.get, names.split(","))):
            # A limit may be set on any ancestor, and a container sees its own group at the top of the mount.
            for group in (Path(path), *Path(path).parents):
                yield from _room_in(
                    root / "sys/fs/cgroup" / controller.mount / group.relative_to("/"), controller
                )


def _room_in(group: Path, controller: _Controller) -> Iterator[int]:
    for name in controller.limits:
        with contextlib.suppress(OSError, ValueError):  # there is no such group, or its limit is "max"
            limit = int((group / name).read_text())
            counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            cached = sum(int(counts.get(each, 0)) for each in controller.cache)
            yield limit - int((group / controller.usage).read_text()) + cached
