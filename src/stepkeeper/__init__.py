"""Stop a training loop at any moment, lose nothing, resume bit for bit."""

from stepkeeper import stats
from stepkeeper._frameworks import register_adapter
from stepkeeper._history import Sink
from stepkeeper._run import Run, TrainerRun
from stepkeeper.checkpoint import (
    Checkpointer,
    CheckpointError,
    DamagedCheckpointError,
    Pickled,
    SignatureMismatchError,
    UnstorableError,
)
from stepkeeper.coordinator import Coordinator, OutOfRangeError, Preempted, RankError, StopReason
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
    "CheckpointError",
    "Checkpointer",
    "Coordinator",
    "DamagedCheckpointError",
    "DeviceStepStats",
    "LooperTask",
    "LooperThread",
    "NodeExecStats",
    "OutOfRangeError",
    "Pickled",
    "Preempted",
    "RankError",
    "Run",
    "ScopedAllocatorOptions",
    "SignatureMismatchError",
    "Sink",
    "StepStats",
    "StepStatsCollector",
    "StopReason",
    "StringTensorInfoMap",
    "TensorInfo",
    "TrainerRun",
    "UnstorableError",
    "register_adapter",
    "stats",
]
