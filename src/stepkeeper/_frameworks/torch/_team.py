"""The ranks of torch.distributed as a team, which talks through the process group's store."""

import os
from datetime import timedelta
from typing import Any

import torch

from stepkeeper._ranks import Ranks, Team, TrainingThread

TIMEOUT_VARIABLE = "STEPKEEPER_RANK_TIMEOUT_SECS"
SILENCE_SECS = 120.0

# As long as torch.distributed waits for a collective on the CPU.
ENTRY_SECS = 1800.0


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

    rank, size = dist.get_rank(), dist.get_world_size()
    return Ranks(connect, rank, size, training, entry_secs=ENTRY_SECS, silence_secs=_silence_secs())


def _silence_secs() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE, "").strip()
    try:
        secs = float(text or SILENCE_SECS)
    except ValueError:
        secs = 0
    if not secs > 0:
        raise ValueError(f"{TIMEOUT_VARIABLE} must be a number of seconds above 0; got {text!r}")
    return secs
