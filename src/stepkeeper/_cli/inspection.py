"""`stepkeeper inspect`: what a checkpoint holds, and whether it is whole."""

import re
from pathlib import Path
from typing import Any

from stepkeeper._base._text import printable
from stepkeeper._cli.status import format_time
from stepkeeper._frameworks._dtypes import DTYPES
from stepkeeper._history._folder import VERSION, RunFolder
from stepkeeper._history._metrics_file import spelled
from stepkeeper._run._progress import format_value
from stepkeeper.checkpoint import CheckpointError, DamagedCheckpointError
from stepkeeper.checkpoint._format import _manifest
from stepkeeper.checkpoint._format._reader import Reader
from stepkeeper.checkpoint._storage._folder import FolderStorage, identity_of
from stepkeeper.stats import DataType
from stepkeeper.stats._summary import format_table

_DTYPE_NAMES = {dtype.proto: name for name, dtype in DTYPES.items()}


def examine(path: Path, verify: bool) -> dict[str, Any]:
    """Describe the newest whole checkpoint at `path`. With `verify`, check all that are there."""
    while True:
        folders = {folder: identity_of(folder) for folder in _checkpoints(path)}
        faults: list[str] = []
        whole: list[dict[str, Any]] = []
        for folder, identity in folders.items():
            try:
                if verify or not whole:
                    whole.append(_describe(folder, verify))
            except (DamagedCheckpointError, FileNotFoundError) as error:
                # A live run may have replaced or deleted it meanwhile.
                if identity is not None and identity == identity_of(folder):
                    faults.append(str(error))
        if whole:
            verified = sorted(each["step"] for each in whole) if verify else []
            return {"version": VERSION, **whole[0], "verified": verified, "damaged": faults}
        if faults:
            raise DamagedCheckpointError("; ".join(faults))


def as_text(found: dict[str, Any]) -> str:
    import tqdm

    size = tqdm.tqdm.format_sizeof(found["bytes"], "B")
    facts = [f"step {found['step']:,}", format_time(found["time"]), size]
    facts += [f"{found['ranks']} ranks"] * (found["ranks"] > 1)
    facts += [f"{name}={format_value(value)}" for name, value in found["metrics"].items()]
    lines = [found["path"], ", ".join(facts), f"holds: {', '.join(found['names'])}"]
    arrays = [[name, each["dtype"], str(tuple(each["shape"]))] for name, each in found["signature"].items()]
    sections = ["\n".join(map(printable, lines))]
    sections += [format_table([["array", "dtype", "shape"], *arrays], text_columns=3)] if arrays else []
    if found["verified"]:
        sections.append(f"every checksum holds in: {', '.join(f'step-{step}' for step in found['verified'])}")
    return "\n\n".join(sections)


def _checkpoints(path: Path) -> list[Path]:
    """The newest first."""
    if not path.is_dir():
        raise CheckpointError(f"{str(path)!r} {'is not a folder' if path.exists() else 'does not exist'}")
    for folder in (RunFolder(path).checkpoints, path):
        if folder.is_dir() and (committed := FolderStorage(folder).committed()):
            return list(committed.values())[::-1]
    if (path / _manifest.NAME).exists() or re.search(r"step-[0-9]+$", path.name):
        return [path]
    raise CheckpointError(f"there is no checkpoint in {str(path)!r}")


def _describe(folder: Path, verify: bool) -> dict[str, Any]:
    reader = Reader(folder)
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
        "path": str(folder),
        "step": manifest.step,
        "time": manifest.time,
        "ranks": manifest.ranks,
        "bytes": sum(file.size for file in manifest.files),
        "metrics": spelled(manifest.metrics),
        "names": list(dict.fromkeys(tree.name for tree in manifest.state)),
        "signature": dict(sorted(signature.items())),
    }
