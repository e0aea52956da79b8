"""Snapshots of training state, and the directory that keeps them."""

from ._checkpointer import Checkpointer
from ._divergence import account_of
from ._errors import CheckpointError, DamagedCheckpointError, SignatureMismatchError, UnstorableError, spell
from ._format import MANIFEST_NAME, Divergence, Reader, read_head
from ._manager import CheckpointManager, WriteResult
from ._retention import Retention, Score, is_better
from ._retry import SLOW_DISK_BYTES_PER_SEC, STALL_SECS
from ._search import Search
from ._snapshot import Arena, ResultCopier, Snapshot, measure
from ._state import RUN_STATE_NAME, check_names, contents_of, encode, walk
from ._storage import RUN_SUBFOLDER, FolderStorage, LeaseLostError, LocalFiles, Storage, refuse_as_run_folder

__all__ = [
    "CheckpointError",
    "Checkpointer",
    "DamagedCheckpointError",
    "SignatureMismatchError",
    "UnstorableError",
]
