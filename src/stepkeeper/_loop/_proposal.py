"""What each rank brings to a meeting, and what all of them take away."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from stepkeeper.coordinator import RankError, StopReason


class RankProposal(NamedTuple):
    """Plain JSON values, since they may cross to other ranks."""

    place: str = ""  # must be the same on all ranks
    jobs: str = ""  # and so must this
    reason: list[Any] | None = None  # the fields of a StopReason
    best: float | None = None  # a value of the `keep_best` metric that beats the best so far
    save: bool = False
    finish: bool = False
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
            raise RankError(
                f"the ranks' jobs differ: rank 0 has [{first.jobs}] and rank {rank} has [{other.jobs}]. "
                "Call run.every alike on all ranks, with rank=0 for a job that only one should run"
            )
        if other.place != first.place:
            raise RankError(
                f"the ranks are out of step: rank 0 is at {first.place} and rank {rank} at {other.place}. "
                "Every rank must take the same number of steps, and reach the same break or finish()"
            )
    merged: dict[str, Any] = {
        "reason": _gravest(proposals),
        "best": next((each.best for each in proposals if each.best is not None), None),
    }
    for flag in ("save", "finish", "rescued", "unsaved", "failed", "torn"):
        merged[flag] = any(getattr(each, flag) for each in proposals)
    for names in ("late", "busy", "slow", "untimed"):
        merged[names] = sorted({name for each in proposals for name in getattr(each, names)})
    return first._replace(**merged)


def _gravest(proposals: list[RankProposal]) -> list[Any] | None:
    reasons = [(StopReason(*each.reason), rank) for rank, each in enumerate(proposals) if each.reason]
    if not reasons:
        return None
    # A rank that only heard of an error from another has nothing to add to that one's account.
    reason, rank = max(
        reasons, key=lambda each: (each[0].severity, not each[0].detail.startswith("RankError"))
    )
    detail = f"rank {rank} failed: {reason.detail}" if reason.kind == "error" else reason.detail
    return [reason.kind, detail, reason.signum]
