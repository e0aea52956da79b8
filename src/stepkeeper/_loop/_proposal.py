"""What each rank brings to a meeting, where it stands included, and what all of them take away."""

from collections.abc import Sequence
from enum import Enum, StrEnum, auto
from typing import Any, NamedTuple

from stepkeeper._ranks import UNEVEN_ADVICE, by_ranks
from stepkeeper.coordinator import RankError, StopReason


class Place(Enum):
    """The value is for the error that tells of ranks at different places."""

    RESUME = "a resume"  # of a trainer that owns the loop
    STEPS_START = "the start of the steps"
    EPOCHS_START = "the start of the epochs"
    BATCHES_START = "the start of the batches"
    STEP_END = "the end of a step"
    BATCHES_END = "the end of the batches"
    BREAK = "a break"
    EPOCH_END = "the end of an epoch"
    STEPS_END = "the end of the steps"
    EPOCHS_END = "the end of the epochs"
    RUN_END = "the end of the run"


# Only here does a job run that is due by time. After the loop, say, the state may be put to other uses.
IN_TRAINING = (Place.STEP_END, Place.EPOCH_END)
# Here the state is saved, and the boundary returns only once that is durable.
FINAL = (Place.STEPS_END, Place.EPOCHS_END, Place.RUN_END)


class Request(StrEnum):
    """What the program or a command may ask for, besides a stop."""

    SAVE = auto()
    FINISH = auto()


class RankProposal(NamedTuple):
    """Plain JSON values, since they may cross to other ranks."""

    place: str = ""  # must be the same on all ranks
    jobs: str = ""  # and so must this
    reason: list[Any] | None = None  # the fields of a StopReason
    best: float | None = None  # a value of the `keep_best` metric that beats the best so far
    requests: Sequence[str] = ()
    rescued: bool = False  # the held snapshot is being written
    unsaved: bool = False  # the last write failed, or was dropped
    failed: bool = False  # a write was given up, which ends the run
    torn: bool = False  # the state may hold half a step
    # The names of the jobs, and of other work between steps, that are:
    late: Sequence[str] = ()  # due by time
    busy: Sequence[str] = ()  # still at their last background work
    slow: Sequence[str] = ()
    untimed: Sequence[str] = ()  # yet to run in this process

    def may_be_slow(self, work: str) -> bool:
        return work in self.slow or work in self.untimed


def merge(sent: list[Any]) -> RankProposal:
    """One proposal that grants them all."""
    proposals = [RankProposal(*each) for each in sent]
    first = proposals[0]
    for rank, other in enumerate(proposals):
        if other.jobs != first.jobs:
            why = f"the ranks' jobs differ: rank 0 has [{first.jobs}] and rank {rank} has [{other.jobs}]"
            advice = "Call run.every alike on all ranks, with rank=0 for a job that only one should run"
            raise RankError(f"{why}. {advice}")
        if other.place != first.place:
            places = by_ranks({at: f"at {each.place}" for at, each in enumerate(proposals)})
            raise RankError(f"the ranks are out of step ({places}). {UNEVEN_ADVICE}")
    best = next((each.best for each in proposals if each.best is not None), None)
    merged: dict[str, Any] = {"reason": _gravest(proposals), "best": best}
    for flag in ("rescued", "unsaved", "failed", "torn"):
        merged[flag] = any(getattr(each, flag) for each in proposals)
    for names in ("requests", "late", "busy", "slow", "untimed"):
        merged[names] = sorted({name for each in proposals for name in getattr(each, names)})
    return first._replace(**merged)


def _gravest(proposals: list[RankProposal]) -> list[Any] | None:
    reasons = [(StopReason(*each.reason), rank) for rank, each in enumerate(proposals) if each.reason]
    if not reasons:
        return None
    # A rank that only heard of an error from another has nothing to add to that one's account.
    reason, rank = max(reasons, key=lambda it: (it[0].severity, not it[0].detail.startswith("RankError")))
    detail = f"rank {rank} failed: {reason.detail}" if reason.kind == "error" else reason.detail
    return [reason.kind, detail, reason.signum]
