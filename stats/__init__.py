"""Where the time went: the schema, the collector and the file formats."""

from stepkeeper.stats._collector import StepStatsCollector
from stepkeeper.stats._files import load, save
from stepkeeper.stats._summary import Summary, SummaryRow
from stepkeeper.stats._tensor_map import StringTensorInfoMap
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
