"""What is stored about an attempt."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from stepkeeper.stats import SummaryRow

from ._binned_curve import BinnedCurve
from ._gauges import GpuUse


class Part(StrEnum):
    """The parts of the wall time."""

    TRAINING = "training"
    DATA = "waiting for data"
    JOB = "job "  # and its name
    EPOCH_END = "end of epoch"
    STALLS = "checkpoint stalls"
    START_UP = "start-up"
    LOST = "lost steps"
    OTHER = "other"


Parts = dict[str, float]

RANK_ERROR = "RankError: "  # begins the detail of an ending that tells which rank failed


class TimeSplit(NamedTuple):
    """The totals of an attempt at one instant."""

    step: int
    secs: float
    parts: Parts


class Ending(NamedTuple):
    """`kind` is a `StopReason`'s, or "finished", "exit", "killed" or "forked"."""

    kind: str
    detail: str = ""

    @property
    def is_crash(self) -> bool:
        is_failing_exit = self.kind == "exit" and self.detail not in ("sys.exit(None)", "sys.exit(0)")
        return is_failing_exit or self.kind in ("error", "stalled", "killed")

    @property
    def blames_a_rank(self) -> bool:
        return self.kind == "error" and self.detail.startswith(RANK_ERROR)

    def __str__(self) -> str:
        detail = " ".join(self.detail.split())  # an error may have several lines
        if self.blames_a_rank:
            return detail.removeprefix(RANK_ERROR)
        texts = {
            "finished": "finished",
            "requested": "stopped on request",
            "time_limit": f"stopped: {detail}",
            "command": "stopped by `stepkeeper stop`",
            "killed": f"killed by {detail}" if detail else "killed, with no ending recorded",
            "forked": f"forked from {detail}",
            "stalled": f"stalled: {detail}",
            "error": f"failed with {detail}",
        }
        return texts.get(self.kind, f"stopped by {detail}")


@dataclass
class AttemptRecord:
    number: int
    token: str  # names this attempt in a request
    host: str
    pid: int
    ranks: int
    started: float  # Unix time
    now: TimeSplit
    first_step: int | None = None  # None until the run is entered
    saves: list[TimeSplit] = field(default_factory=list)  # at its newest snapshots
    ending: Ending | None = None
    written: float = 0  # Unix time, read anew: the clock behind `now.secs` stands still in a suspend
    pid_space: str = ""
    saved_step: int | None = None  # of the newest checkpoint that it knew to be durable
    launcher_pid: int | None = None  # of one that starts it again after a crash
    first_step_secs: float | None = None  # from its start until its first step began
    finished_thens: dict[str, int] = field(default_factory=dict)  # by job, the step of its last

    @property
    def updated(self) -> float:
        return self.written or self.started + self.now.secs

    @property
    def steps_taken(self) -> int:
        return 0 if self.first_step is None else self.now.step - self.first_step

    @property
    def secs_per_step(self) -> float:
        """With its share of the waits for data, the jobs and the checkpoints."""
        busy_secs = sum(secs for name, secs in self.now.parts.items() if name != Part.START_UP)
        return busy_secs / self.steps_taken if self.steps_taken > 0 else 0


@dataclass
class RankRecord:
    """A rank's file: the attempt as that rank saw it, and the details that only recent attempts keep."""

    attempt: AttemptRecord
    epoch: int = 0
    total_steps: int | None = None
    steps_per_sec: float | None = None
    latest: dict[str, Any] = field(default_factory=dict)
    best_step: int | None = None
    disk_trouble: str | None = None  # a checkpoint's write that is failing or has stalled
    secs_since_step: float = 0
    stopping: str | None = None  # why it was asked to stop
    rows: list[SummaryRow] = field(default_factory=list)
    on_training_thread: list[str] = field(default_factory=list)  # names, on the CPU
    step_times: BinnedCurve = field(default_factory=BinnedCurve)  # of the whole run
    gpu: GpuUse | None = None
    has_state: bool = True  # False if the checkpoints hold only the counts
    has_trainer: bool = False  # a trainer owns the loop, and saves by itself
    trainer_checkpoint: str | None = None  # the path of that trainer's newest

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"attempt": vars(self.attempt), "step_times": self.step_times.to_json()}
