"""Snapshots of training state, and the directory that keeps them."""

from ._checkpointer import Checkpointer
from ._divergence import account_of
from ._errors import (
    CheckpointError,
    DamagedCheckpointError,
    KeyPath,
    SignatureMismatchError,
    UnstorableError,
    spell,
)
from ._export import export
from ._fork import copy_checkpoint
from ._format import MANIFEST_NAME, Divergence, Reader, read_head
from ._manager import CheckpointManager, WriteResult
from ._rescued_parts import is_unsaved, leave_part, rescued_step
from ._rescuer import Rescuer
from ._retention import Retention, Score, is_better
from ._retry import STALL_SECS
from ._search import Search
from ._snapshot import BufferNotReadyError, ResultCopier, SharedMemory, Slots, Snapshot, check_allocator
from ._state import (
    PLAIN_TYPES,
    RUN_STATE_NAME,
    AttributeChanges,
    Entry,
    Frozen,
    Pickled,
    check_names,
    contents_of,
    data_in,
    digest_of_all,
    encode,
    encode_apart,
    freeze,
    glance_at,
    is_loader,
    is_record,
    is_simulation,
    is_storable,
    nbytes_in,
    objects_of,
    plan_restore,
    restore_value,
    thaw,
    walk,
)
from ._storage import (
    RUN_SUBFOLDER,
    BucketStorage,
    FolderStorage,
    LeaseLostError,
    LocalFiles,
    Storage,
    refuse_as_run_folder,
    refuse_as_run_url,
    storage_at,
)

__all__ = [
    "CheckpointError",
    "Checkpointer",
    "DamagedCheckpointError",
    "Pickled",
    "SignatureMismatchError",
    "UnstorableError",
]
