"""Where the time went: the schema, the collector and the file formats."""

from stepkeeper.stats._collector import CPU, StepStatsCollector, as_name, canonical_device
from stepkeeper.stats._files import load, save
from stepkeeper.stats._labels import notes
from stepkeeper.stats._series import BACKLOG, END, START, THREAD, Laps, Records, Series, series_lock
from stepkeeper.stats._summary import Summary, SummaryRow, format_table
from stepkeeper.stats._tensor_map import StringTensorInfoMap
from stepkeeper.stats.gpu import GpuLoad, GpuMemory, cuda
from stepkeeper.stats.schema_pb2 import (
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
