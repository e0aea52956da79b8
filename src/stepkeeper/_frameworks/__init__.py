"""One adapter per library. No other folder asks which framework a value belongs to."""

from ._adapter import Adapter, Bytes, Described, GpuCopier, Leaf, Node, Piece, Shape, ShardedLike, Stored
from ._dtypes import DTYPES, nbytes_of
from ._numpy import named_dtype
from ._registry import adapter, adapters, array_adapter, register_adapter, registered, registrations, stateful
from ._scalars import Number, Pending, capture_scalar
