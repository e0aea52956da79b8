"""What is stored about an attempt."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from stepkeeper._history._binned_curve import BinnedCurve
from stepkeeper._history._folder import damaged, read_json
from stepkeeper._history._gpu import GpuUse
from stepkeeper.stats import SummaryRow

# The parts of the wall time.
TRAINING = "training"
DATA = "waiting for data"
JOB = "job "  # and its name
EPOCH_END_PART = "end of epoch"
STALLS = "checkpoint stalls"
START_UP = "start-up"
LOST = "lost steps"
OTHER = "other"

Parts = dict[str, float]

STEP_TIME_RANGES = 512

RANK_ERROR = "RankError: "  # begins the detail of an ending that tells which rank failed

# What reading a file of the wrong shape raises.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError)


class TimeSplit(NamedTuple):
    """The totals of an attempt at one instant."""

    step: int
    secs: float
    parts: Parts

    @staticmethod
    def parse(step: Any, secs: Any, parts: Any) -> "TimeSplit":
        return TimeSplit(int(step), float(secs), parse_parts(parts))


class Ending(NamedTuple):
    """`kind` is a `StopReason`'s, or "finished", "exit" or "killed"."""

    kind: str
    detail: str = ""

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
            "command": f"stopped: {detail}",
            "killed": "killed, with no ending recorded",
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

    @property
    def updated(self) -> float:
        return self.written or self.started + self.now.secs

    @property
    def steps_taken(self) -> int:
        return 0 if self.first_step is None else self.now.step - self.first_step

    @property
    def secs_per_step(self) -> float:
        """With its share of the waits for data, the jobs and the checkpoints."""
        busy_secs = sum(secs for name, secs in self.now.parts.items() if name != START_UP)
        return busy_secs / self.steps_taken if self.steps_taken > 0 else 0

    @classmethod
    def parse(cls, content: Any) -> Self:
        first_step, ending, saved_step = content["first_step"], content["ending"], content.get("saved_step")
        return cls(
            *(kind(content[name]) for name, kind in _PLAIN_FIELDS.items()),
            now=TimeSplit.parse(*content["now"]),  # type: ignore[misc]
            first_step=None if first_step is None else int(first_step),
            saves=[TimeSplit.parse(*mark) for mark in content["saves"]],
            ending=None if ending is None else Ending(*map(str, ending)),
            written=float(content.get("written", 0)),
            pid_space=str(content.get("pid_space", "")),
            saved_step=None if saved_step is None else int(saved_step),
        )


_PLAIN_FIELDS = {"number": int, "token": str, "host": str, "pid": int, "ranks": int, "started": float}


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
    step_times: BinnedCurve = field(default_factory=lambda: BinnedCurve(STEP_TIME_RANGES))  # of the whole run
    gpu: GpuUse | None = None

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"attempt": vars(self.attempt), "step_times": self.step_times.to_json()}

    @classmethod
    def read(cls, path: Path) -> Self:
        content = read_json(path)
        try:
            record = cls(
                **{each.name: content[each.name] for each in dataclasses.fields(cls) if each.name in content}
            )
            record.attempt = AttemptRecord.parse(content["attempt"])
            record.rows = [SummaryRow(*row) for row in content["rows"]]
            record.gpu = GpuUse.parse(*content["gpu"]) if content.get("gpu") else None
            record.step_times = BinnedCurve(STEP_TIME_RANGES).load(content["step_times"])
        except MALFORMED as error:
            raise damaged(path, error) from None
        return record


def parse_parts(parts: Any) -> Parts:
    return {str(name): float(secs) for name, secs in parts.items()}
