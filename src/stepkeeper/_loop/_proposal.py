"""What each rank brings to a boundary, and what all of them take away."""

from typing import Any, NamedTuple

from stepkeeper._ranks._team import RankError
from stepkeeper.coordinator import StopReason


class RankProposal(NamedTuple):
    """Plain JSON values, since they may cross to other ranks. Lists hold the names of jobs."""

    place: str  # must be the same on all ranks
    jobs: str  # and so must this
    reason: list[Any] | None  # the fields of a StopReason
    save: bool
    finish: bool
    rescued: bool  # the held snapshot is being written
    unsaved: bool  # the last write failed, or was dropped
    failed: bool  # a write was given up, which ends the run
    torn: bool  # the state may hold half a step
    best: float | None
    late: list[str]
    busy: list[str]
    slow: list[str]
    untimed: list[str]


def merge(proposals: list[Any]) -> RankProposal:
    """One proposal that grants them all."""
    if len(proposals) == 1:
        return RankProposal(*proposals[0])
    parsed = [RankProposal(*proposal) for proposal in proposals]
    first = parsed[0]
    for rank, proposal in enumerate(parsed):
        if proposal.jobs != first.jobs:
            raise RankError(
                f"the ranks' jobs differ: rank 0 has [{first.jobs}] and rank {rank} has [{proposal.jobs}]. "
                "Call run.every alike on all ranks, with rank=0 for a job that only one should run"
            )
        if proposal.place != first.place:
            raise RankError(
                f"the ranks are out of step: rank 0 is at {first.place} and rank {rank} at {proposal.place}. "
                "Every rank must take the same number of steps, and reach the same break or finish()"
            )
    merged: dict[str, Any] = {
        "reason": _gravest(parsed),
        "best": next((proposal.best for proposal in parsed if proposal.best is not None), None),
    }
    for flag in ("save", "finish", "rescued", "unsaved", "failed", "torn"):
        merged[flag] = any(getattr(proposal, flag) for proposal in parsed)
    for names in ("late", "busy", "slow", "untimed"):
        merged[names] = sorted({name for proposal in parsed for name in getattr(proposal, names)})
    return first._replace(**merged)


def _gravest(parsed: list[RankProposal]) -> list[Any] | None:
    reasons = [
        (StopReason(*proposal.reason), rank) for rank, proposal in enumerate(parsed) if proposal.reason
    ]
    if not reasons:
        return None
    # A rank that only heard of an error from another has nothing to add to that one's account.
    reason, rank = max(
        reasons, key=lambda each: (each[0].severity, not each[0].detail.startswith("RankError"))
    )
    detail = f"rank {rank} failed: {reason.detail}" if reason.kind == "error" else reason.detail
    return [reason.kind, detail, reason.signum]
