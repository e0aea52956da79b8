"""Where the time went: the schema, the collector and the file formats."""

from ._collector import CPU, StepStatsCollector, as_name, canonical_device
from ._files import load, save
from ._messages import notes
from ._series import BACKLOG, END, START, THREAD, Laps, Records, Series, Totals, series_lock
from ._summary import Summary, SummaryRow, format_table
from ._tensor_map import StringTensorInfoMap
from .gpu import GpuLoad, GpuMemory, cuda
from .schema_pb2 import (
    AllocationDescription,
    AllocationRecord,
    AllocatorMemoryUsed,
    DataType,
    DeviceStepStats,
    MemoryStats,
    NodeExecStats,
    NodeOutput,
    ScopedAllocatorOptions,
    StepStats,
    TensorDescription,
    TensorInfo,
    TensorShapeProto,
)

__all__ = [
    "AllocationDescription",
    "AllocationRecord",
    "AllocatorMemoryUsed",
    "DataType",
    "DeviceStepStats",
    "MemoryStats",
    "NodeExecStats",
    "NodeOutput",
    "ScopedAllocatorOptions",
    "StepStats",
    "StepStatsCollector",
    "StringTensorInfoMap",
    "Summary",
    "SummaryRow",
    "TensorDescription",
    "TensorInfo",
    "TensorShapeProto",
    "load",
    "save",
]
