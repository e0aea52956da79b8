"""Copying a checkpoint into another storage, for a new run to go on from."""

import dataclasses
import tempfile

import numpy as np

from ._format import CHUNK_BYTES, MANIFEST_NAME, CheckpointFiles, File, Reader, Tree, Written, read_chunks
from ._state import RUN_STATE_NAME, with_item
from ._storage import Storage

_CHUNKS_AT_ONCE = 32


def copy_checkpoint(reader: Reader, storage: Storage) -> None:
    """`storage` is claimed. The copy needs nothing of the original; `run.finish()` is undone in it."""
    manifest = reader.manifest
    staging = storage.stage(manifest.step)
    try:
        files = [_copy(reader.files, file, staging) for file in manifest.files]
        kept = manifest.kept and [reason for reason in manifest.kept if reason.step == manifest.step]
        state = list(map(_unfinished, manifest.state))
        staging.write_manifest(
            dataclasses.replace(manifest, files=files, state=state, kept=kept, rescued=False)
        )
        storage.commit(staging, manifest.step, [*(file.path for file in files), MANIFEST_NAME])
    finally:
        storage.recover()


def _copy(source: CheckpointFiles, file: File, staging: CheckpointFiles) -> File:
    is_local = not (source.is_remote or staging.is_remote)
    written = (staging.share(source, file, file.file) if is_local else None) or _write(source, file, staging)
    return dataclasses.replace(file, **written._asdict())


def _write(source: CheckpointFiles, file: File, staging: CheckpointFiles) -> Written:
    """By way of a temporary file, since this machine may have less memory than the one that trained."""
    with tempfile.TemporaryFile() as spool:
        for first in range(0, len(file.checksums), _CHUNKS_AT_ONCE):
            data = np.empty(min(_CHUNKS_AT_ONCE * CHUNK_BYTES, file.size - first * CHUNK_BYTES), np.uint8)
            read_chunks(source, file, first, data)
            spool.write(data.data)
        spool.flush()
        return staging.write({file.file: [np.memmap(spool, np.uint8, "r")]})[0]


def _unfinished(each: Tree) -> Tree:
    if each.name != RUN_STATE_NAME:
        return each
    return dataclasses.replace(each, tree=with_item(each.tree, ("jobs", "finished"), False))
