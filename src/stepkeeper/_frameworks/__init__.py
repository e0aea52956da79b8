"""One adapter per library. No other folder asks which framework a value belongs to."""

from ._adapter import (
    Adapter,
    Attributes,
    Described,
    FoundMeshes,
    HiddenState,
    Leaf,
    Node,
    ShardedLike,
    Spread,
    Stateful,
    Stored,
)
from ._dtypes import DTYPES, aligned_array, aligned_bytes, nbytes_of
from ._gpu_copying import Bytes, GpuCopier, Piece
from ._joining import Join
from ._loading import DataTools, IndexedPass, LoadEvent, Split, SplitState
from ._numpy import named_dtype
from ._placement import Placement
from ._registry import (
    adapter,
    adapters,
    array_adapter,
    parts_of,
    records,
    register_adapter,
    registered,
    registrations,
    stateful,
)
from ._scalars import Number, Pending, capture_scalar
from ._settings import Edit, Revisions, Tuner
from ._shards import Offsets, Part, Shape, Shard, read_region, read_whole
