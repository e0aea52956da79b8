"""The folders that get passed for a directory of checkpoints: one checkpoint, or a run's own folder."""

import os
import re
from pathlib import Path

from stepkeeper.checkpoint._errors import CheckpointError
from stepkeeper.checkpoint._format import _manifest
from stepkeeper.checkpoint._format._tensor_file import is_ours
from stepkeeper.checkpoint._storage._folder import FolderStorage, holds_a_checkpoint
from stepkeeper.checkpoint._storage._lease import LOCK_NAME

RUN_SUBFOLDER = "checkpoints"


def rewind_marker(directory: Path, step: int | str) -> Path:
    """An empty file, which says that a Run has obeyed `resume=step`."""
    return directory / f"rewound-to-{step}"


def readable(directory: FolderStorage) -> dict[int, Path]:
    """The checkpoints for a reader of `directory`. Raises where finding none would pass for a fresh start."""
    path = directory.path
    if (committed := directory.committed()) or directory.is_claimed:
        return committed
    if is_a_checkpoint(path):
        return {_manifest.read_head(path).step: path}
    inner = path / RUN_SUBFOLDER
    if inner.is_dir() and ((inner / LOCK_NAME).exists() or FolderStorage(inner).committed()):
        raise CheckpointError(
            f"{str(path)!r} is the folder of a run: pass {str(inner)!r} for its checkpoints"
        )
    if re.fullmatch(r"step-[0-9]+", path.name) and (steps := list(FolderStorage(path.parent).committed())):
        raise CheckpointError(
            f"{str(path)!r} holds no checkpoint: pass {str(path.parent)!r}, which has the steps {steps}"
        )
    if not (path / LOCK_NAME).exists() and any(map(is_ours, path.glob("*.safetensors"))):
        raise _manifest.damaged(path, f"{_manifest.NAME} is missing")
    return {}


def is_a_checkpoint(path: Path) -> bool:
    """A directory may hold a user's manifest.json, or weights that were copied out of a checkpoint."""
    if not os.path.lexists(path / _manifest.NAME) or (path / LOCK_NAME).exists():
        return False
    return holds_a_checkpoint(path)


def refuse_to_write_inside(path: Path) -> None:
    if is_a_checkpoint(path):
        raise CheckpointError(
            f"{str(path)!r} is one checkpoint, which can only be restored: to save, pass another folder"
        )
