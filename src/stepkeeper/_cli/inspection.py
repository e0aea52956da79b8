"""`stepkeeper inspect`: what a checkpoint holds, and whether it is whole."""

import functools
import itertools
import re
from pathlib import Path
from typing import Any

from stepkeeper._base import printable
from stepkeeper._cli.status import format_time
from stepkeeper._frameworks import DTYPES
from stepkeeper._history import RUN_FORMAT_VERSION, RunFolder, spelled
from stepkeeper._ranks import Team
from stepkeeper._run import format_value
from stepkeeper.checkpoint import (
    MANIFEST_NAME,
    CheckpointError,
    DamagedCheckpointError,
    FolderStorage,
    LocalFiles,
    Reader,
    Search,
    Storage,
)
from stepkeeper.stats import DataType, format_table

_DTYPE_NAMES = {dtype.proto: name for name, dtype in DTYPES.items()}


def examine(path: Path, verify: bool) -> dict[str, Any]:
    """Describe the newest whole checkpoint at `path`. With `verify`, check all that are there."""
    describe = functools.partial(_describe, verify=verify)
    faults: list[str] = []
    if storage := _directory_at(path):
        search = Search(storage, Team())
        whole = list(itertools.islice(search.newest_first(describe), None if verify else 1))
        faults = [fault.text for fault in search.faults.values()]
    else:
        whole = [describe(Reader(LocalFiles(path)))]
    if not whole:
        raise DamagedCheckpointError("; ".join(faults))
    verified = sorted(each["step"] for each in whole) if verify else []
    return {"version": RUN_FORMAT_VERSION, **whole[0], "verified": verified, "damaged": faults}


def as_text(found: dict[str, Any]) -> str:
    import tqdm

    size = tqdm.tqdm.format_sizeof(found["bytes"], "B")
    facts = [f"step {found['step']:,}", format_time(found["time"]), size]
    if found["ranks"] > 1:
        facts.append(f"{found['ranks']} ranks")
    facts += [f"{name}={format_value(value)}" for name, value in found["metrics"].items()]
    lines = [found["path"], ", ".join(facts), f"holds: {', '.join(found['names'])}"]
    arrays = [[name, each["dtype"], str(tuple(each["shape"]))] for name, each in found["signature"].items()]
    sections = ["\n".join(map(printable, lines))]
    if arrays:
        sections.append(format_table([["array", "dtype", "shape"], *arrays], text_columns=3))
    if found["verified"]:
        sections.append(f"every checksum holds in: {', '.join(f'step-{step}' for step in found['verified'])}")
    return "\n\n".join(sections)


def _directory_at(path: Path) -> Storage | None:
    """The checkpoints of the run or the directory at `path`, or None if `path` is one checkpoint."""
    if not path.is_dir():
        raise CheckpointError(f"{str(path)!r} {'is not a folder' if path.exists() else 'does not exist'}")
    for folder in (RunFolder(path).checkpoints, path):
        if folder.is_dir() and (storage := FolderStorage(folder)).committed():
            return storage
    if (path / MANIFEST_NAME).exists() or re.search(r"step-[0-9]+$", path.name):
        return None
    raise CheckpointError(f"there is no checkpoint in {str(path)!r}")


def _describe(reader: Reader, verify: bool) -> dict[str, Any]:
    manifest = reader.manifest
    if verify:
        reader.verify()
    signature = {
        name: {
            "dtype": _DTYPE_NAMES[DataType.Name(info.dtype)],
            "shape": [dim.size for dim in info.tensor_shape.dim],
        }
        for name, info in reader.signature().items()
    }
    return {
        "path": reader.location,
        "step": manifest.step,
        "time": manifest.time,
        "ranks": manifest.ranks,
        "bytes": sum(file.size for file in manifest.files),
        "metrics": spelled(manifest.metrics),
        "names": list(dict.fromkeys(tree.name for tree in manifest.state)),
        "signature": dict(sorted(signature.items())),
    }
