"""The bytes of one checkpoint: its manifest and its safetensors files."""

from stepkeeper.checkpoint._format._files import Buffers, CheckpointFiles, OpenFile, damaged, read_start
from stepkeeper.checkpoint._format._manifest import (
    CHECKPOINT_FORMAT,
    CHUNK_BYTES,
    MANIFEST_NAME,
    MAX_MANIFEST_BYTES,
    RUN_STATE_NAME,
    Divergence,
    File,
    KeepReason,
    Manifest,
    NotFinite,
    Tree,
    read_head,
    read_manifest,
)
from stepkeeper.checkpoint._format._reader import Reader
from stepkeeper.checkpoint._format._sharing import Assignment, Inventory, assign, file_stems, merge_trees
from stepkeeper.checkpoint._format._tensor_file import header_for, read_file, starts_as_ours, write_files
