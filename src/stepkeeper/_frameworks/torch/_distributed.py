"""torch.distributed: its ranks as a team, and what it shows of a model."""

import os
from datetime import timedelta
from typing import Any

import torch

from stepkeeper._ranks import Ranks, Team, TrainingThread

TIMEOUT_VARIABLE = "STEPKEEPER_RANK_TIMEOUT_SECS"
SILENCE_SECS = 120.0


def distributed_team(training: TrainingThread) -> Team | None:
    dist = torch.distributed
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return None
    store = dist.distributed_c10d._get_default_store()

    def connect() -> Any:
        # Each clone is a connection of its own, so ours never hold up the process group's.
        client = store.clone()
        client.set_timeout(timedelta(days=3650))
        return client

    return Ranks(connect, dist.get_rank(), dist.get_world_size(), training, _silence_secs())


def _silence_secs() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE, "").strip()
    try:
        secs = float(text or SILENCE_SECS)
    except ValueError:
        secs = 0
    if not secs > 0:
        raise ValueError(f"{TIMEOUT_VARIABLE} must be a number of seconds above 0; got {text!r}")
    return secs


def replicas_of(value: Any) -> int | None:
    if not isinstance(value, torch.nn.Module):
        return None
    wrappers = (
        each for each in value.modules() if isinstance(each, torch.nn.parallel.DistributedDataParallel)
    )
    return next((each.process_group.size() for each in wrappers), 1)


def flaw_of_communication(value: Any) -> str | None:
    hooks = value._comm_hooks if isinstance(value, torch.nn.parallel.DistributedDataParallel) else ()
    for _, state in hooks:
        if hasattr(state, "iter"):  # as those of PowerSGD and of local SGD have
            return f"has a communication hook, whose {type(state).__name__} starts over on a resume"
    return None


def is_of_pipeline(value: Any) -> bool:
    return type(value).__module__.startswith("torch.distributed.pipelining")
