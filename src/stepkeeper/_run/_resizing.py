"""Resuming on another number of ranks: whose state each one takes, and what the user is told."""

from collections.abc import Callable, Mapping
from typing import Any

from stepkeeper._base import log
from stepkeeper._frameworks import adapters
from stepkeeper._ranks import Team
from stepkeeper.checkpoint import RUN_STATE_NAME, CheckpointError, Reader, SignatureMismatchError


def plan_for_rank[Plan](
    reader: Reader, team: Team, state: Mapping[str, Any], plan: Callable[[Reader], Plan]
) -> Plan:
    """Each rank takes the place of a saved one whose state fits its own, as a pipeline's stage must."""
    if reader.manifest.ranks == team.size:
        return plan(reader)
    misfits = []
    for role in sorted(reader.roles(without=RUN_STATE_NAME), key=lambda ranks: reader.rank not in ranks):
        stand_in = reader.as_rank(reader.rank if reader.rank in role else role[team.rank % len(role)])
        try:
            planned = plan(stand_in)
        except SignatureMismatchError as error:
            misfits.append(error)
            continue
        _refuse_alike_stages(stand_in, role, team, state)
        return planned
    raise misfits[0]


def warn_of_other_ranks(
    saved_on: int, size: int, differed: list[str], unlisted: list[str], starts_again: bool
) -> None:
    text = "it is not bit for bit"
    if starts_again:
        text += ". The epoch starts again from its first batch, since its loader had no DistributedSampler"
    if size > saved_on:
        text += ". New ranks keep their own random state"
    if differed:
        text += f". {differed} differed by rank, and each rank gets what one saved rank had"
    if unlisted:
        text += f". What each rank had summed up for itself is not added up anew: see {', '.join(unlisted)}"
    log.warning(f"saved on {saved_on} ranks and resumed on {size}, so {text}")


def _refuse_alike_stages(reader: Reader, role: list[int], team: Team, state: Mapping[str, Any]) -> None:
    sharded = reader.name_that_differs_by_mesh(role, without=RUN_STATE_NAME)
    whole = (name for name, value in state.items() if _is_kept_by_groups(reader, role, team, name, value))
    if name := sharded or next(whole, None):
        why = f"several groups of ranks have saved other arrays under the same keys of state[{name!r}]"
        advice = f"resume on {reader.manifest.ranks} ranks. To change that, name each stage's layers apart"
        raise CheckpointError(f"{why}, so it is unknown which are for rank {team.rank}: {advice}")


def _is_kept_by_groups(reader: Reader, role: list[int], team: Team, name: str, value: Any) -> bool:
    """Whether it is a model that groups of ranks each keep alike, or did. One per rank has no such order."""
    replicas = next(filter(None, (adapter.replicas_of(value) for adapter in adapters())), None)
    if replicas is None or replicas == team.size:
        return False
    versions = reader.versions_of(name, role)
    return len(versions) > 1 and (replicas > 1 or len(versions) < len(role))
