"""The arguments of a `Run`, checked."""

from collections.abc import Callable
from typing import NamedTuple

from stepkeeper._history import RunFolder
from stepkeeper._loop import Period
from stepkeeper._ranks import Team
from stepkeeper._run._limits import TimeLimit
from stepkeeper.checkpoint import CheckpointManager


class Options(NamedTuple):
    folder: RunFolder | None
    make_checkpoints: Callable[[Team], CheckpointManager] | None  # the team is known only on entering
    save_every: Period
    resume: bool | int
    time_limit: TimeLimit | None
    step_timeout_secs: float | None
    progress: bool | None
