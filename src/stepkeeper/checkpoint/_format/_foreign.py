"""Telling our files from those of the same name that another program wrote."""

import contextlib
import json

from stepkeeper.checkpoint._errors import DamagedCheckpointError

from ._files import MANIFEST_NAME, CheckpointFiles, read_start
from ._manifest import CHECKPOINT_FORMAT, MAX_MANIFEST_BYTES
from ._tensor_file import FILE_METADATA

_HEADER_START = json.dumps({"__metadata__": FILE_METADATA}, separators=(",", ":"))[:-1].encode()


def is_ours(files: CheckpointFiles, name: str) -> bool:
    """A manifest counts as ours unless it is plainly another's, and a tensor file only if it says so."""
    if name == MANIFEST_NAME:
        return not _has_foreign_manifest(files)
    if name.endswith(".safetensors"):
        with contextlib.suppress(DamagedCheckpointError), files.open(name) as opened:
            return read_start(opened, 8 + len(_HEADER_START))[8:] == _HEADER_START
    return False


def _has_foreign_manifest(files: CheckpointFiles) -> bool:
    """Whole JSON that is nothing like ours. Damage cuts a manifest short, or changes a little of it."""
    try:
        with files.open(MANIFEST_NAME) as opened:
            if CHECKPOINT_FORMAT.encode() in read_start(opened, 100) or opened.size > MAX_MANIFEST_BYTES:
                return False
            content = json.loads(read_start(opened, opened.size))
    except DamagedCheckpointError, ValueError, RecursionError:
        return False
    return isinstance(content, dict) and bool(content) and not {"checksum", "state"} <= content.keys()
