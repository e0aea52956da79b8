"""Snapshots of training state, and the directory that keeps them."""

from stepkeeper.checkpoint._checkpointer import Checkpointer
from stepkeeper.checkpoint._divergence import account_of
from stepkeeper.checkpoint._errors import (
    CheckpointError,
    DamagedCheckpointError,
    SignatureMismatchError,
    UnstorableError,
    spell,
)
from stepkeeper.checkpoint._format import MANIFEST_NAME, RUN_STATE_NAME, Divergence, Reader, read_head
from stepkeeper.checkpoint._manager import CheckpointManager, Restored, WriteResult
from stepkeeper.checkpoint._retention import Retention, Score, is_better
from stepkeeper.checkpoint._retry import SLOW_DISK_BYTES_PER_SEC, STALL_SECS
from stepkeeper.checkpoint._search import Search
from stepkeeper.checkpoint._snapshot import Arena, ResultCopier, Snapshot
from stepkeeper.checkpoint._state import check_names, contents_of, encode, measure, walk
from stepkeeper.checkpoint._storage import (
    RUN_SUBFOLDER,
    FolderStorage,
    LeaseLostError,
    LocalFiles,
    Storage,
    is_locked,
    refuse_as_run_folder,
)

__all__ = [
    "CheckpointError",
    "Checkpointer",
    "DamagedCheckpointError",
    "SignatureMismatchError",
    "UnstorableError",
]
