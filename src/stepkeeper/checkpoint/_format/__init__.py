"""The bytes of one checkpoint: its manifest and its safetensors files."""

from ._arrays import StoredArray
from ._files import (
    CHUNK_BYTES,
    MANIFEST_NAME,
    Buffers,
    CheckpointFiles,
    Pieces,
    Written,
    checksum_of,
    chunks_of,
    damaged,
)
from ._foreign import is_ours
from ._manifest import (
    MAX_MANIFEST_BYTES,
    Divergence,
    File,
    KeepReason,
    Manifest,
    Mesh,
    NotFinite,
    Tree,
    read_head,
    read_manifest,
)
from ._reader import Reader
from ._slabs import SlabReader
from ._tensor_file import check_checksums, header_for, read_chunks, read_file
