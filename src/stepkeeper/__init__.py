"""Stop a training loop at any moment, lose nothing, resume bit for bit."""

from stepkeeper import stats
from stepkeeper.coordinator import Coordinator, OutOfRangeError, Preempted, StopReason
from stepkeeper.looper import LooperTask, LooperThread
from stepkeeper.stats import (
    DeviceStepStats,
    NodeExecStats,
    ScopedAllocatorOptions,
    StepStats,
    StepStatsCollector,
    StringTensorInfoMap,
    TensorInfo,
)

__all__ = [
    "Coordinator",
    "DeviceStepStats",
    "LooperTask",
    "LooperThread",
    "NodeExecStats",
    "OutOfRangeError",
    "Preempted",
    "ScopedAllocatorOptions",
    "StepStats",
    "StepStatsCollector",
    "StopReason",
    "StringTensorInfoMap",
    "TensorInfo",
    "stats",
]
