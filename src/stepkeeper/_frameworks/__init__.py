"""One adapter per library. No other folder asks which framework a value belongs to."""

from stepkeeper._frameworks._adapter import (
    Adapter,
    Bytes,
    Described,
    GpuCopier,
    Node,
    Piece,
    Shape,
    Shard,
    ShardedLike,
    Stateful,
    Stored,
)
from stepkeeper._frameworks._dtypes import DTYPES, nbytes_of
from stepkeeper._frameworks._numpy import named_dtype
from stepkeeper._frameworks._registry import (
    LIBRARIES,
    Registration,
    adapter,
    adapters,
    array_adapter,
    capture_scalar,
    current_team,
    register_adapter,
    registration_of,
    stateful,
)
from stepkeeper._frameworks._scalars import Number, Pending
