"""Snapshots of training state, and the directory that keeps them."""

from stepkeeper.checkpoint._checkpointer import Checkpointer
from stepkeeper.checkpoint._errors import (
    CheckpointError,
    DamagedCheckpointError,
    SignatureMismatchError,
    UnstorableError,
)

__all__ = [
    "CheckpointError",
    "Checkpointer",
    "DamagedCheckpointError",
    "SignatureMismatchError",
    "UnstorableError",
]
