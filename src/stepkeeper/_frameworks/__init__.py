"""One adapter per library. No other folder asks which framework a value belongs to."""

from ._adapter import (
    Adapter,
    Attributes,
    Bytes,
    DataTools,
    Described,
    FoundMeshes,
    GpuCopier,
    HiddenState,
    IndexedPass,
    Join,
    Leaf,
    LoadEvent,
    Node,
    Piece,
    Settings,
    ShardedLike,
    Split,
    SplitState,
    Spread,
    Stateful,
    Stored,
)
from ._dtypes import DTYPES, aligned_array, aligned_bytes, nbytes_of
from ._numpy import named_dtype
from ._registry import adapter, adapters, array_adapter, register_adapter, registered, registrations, stateful
from ._scalars import Number, Pending, capture_scalar
from ._shards import Offsets, Part, Shape, Shard, read_whole
