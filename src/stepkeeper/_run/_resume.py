"""Choosing the step to go on from, and restoring the state, the counters and the place in the data."""

import logging
from collections.abc import MutableMapping
from typing import Any

from stepkeeper._base import log
from stepkeeper._data import DataPosition
from stepkeeper._loop import RunContext
from stepkeeper._ranks import Team
from stepkeeper._run._saved_state import RunState
from stepkeeper.checkpoint import RUN_STATE_NAME, CheckpointError, CheckpointManager, Restored, Storage


def resume_run(
    context: RunContext,
    checkpoints: CheckpointManager,
    state: MutableMapping[str, Any],
    position: DataPosition,
    resume: bool | int,
) -> RunState | None:
    """All ranks call it. Returns the run's own state, if there was a checkpoint."""
    team = context.team
    asked = team.decide("open", lambda: _step_to_restore(checkpoints.storage, resume))
    if not context.is_alone:
        _check_shared(checkpoints.storage, team)
    everything: dict[str, Any] = {**state, RUN_STATE_NAME: None}
    # The program may have added names to its state as it trained.
    restored = checkpoints.restore(everything, asked, adds_missing_names=True)
    if restored is None:
        checkpoints.survey(0)
        return None
    team.decide("open", lambda: _go_on_from(checkpoints, restored.step, resume))
    checkpoints.survey(restored.step)
    own: RunState = everything.pop(RUN_STATE_NAME)
    state.update(everything)
    context.counters.resume(restored.step, own["epoch"])
    if restored.saved_ranks == team.size:
        position.resume(own["position"])
    else:
        position.resume_elsewhere(own["position"], own_streams=team.rank < restored.saved_ranks)
        if context.leads:
            _warn_of_other_ranks(restored, team.size)
    return own


def _step_to_restore(storage: Storage, resume: bool | int) -> int | None:
    """None stands for the newest."""
    steps = list(storage.committed())
    if resume is False and steps:
        raise CheckpointError(
            f"resume=False, but {storage.location!r} has a checkpoint of step {steps[-1]}: "
            "choose another directory, or move that one away"
        )
    if isinstance(resume, bool):
        return None
    if steps and (marker := storage.rewind_marker(resume)):
        if steps[-1] != resume:
            again = f"to rewind once more, delete {marker}"
            log(logging.WARNING, f"resume={resume} has rewound this run before, so it goes on; {again}")
        return None
    return resume


def _check_shared(storage: Storage, team: Team) -> None:
    def judge(seen: list[bool]) -> None:
        storage.recover()  # which clears the probe away
        if blind := [rank for rank, sees in enumerate(seen) if not sees]:
            raise CheckpointError(
                f"ranks {blind} do not see rank 0's {storage.location!r}: "
                "all ranks need the same directory, on a file system that they share"
            )

    probe = storage.files(team.decide("open", lambda: storage.stage(0).name))
    team.agree("open", lambda: probe.identity() is not None, judge)


def _go_on_from(checkpoints: CheckpointManager, step: int, resume: bool | int) -> None:
    """Set the later checkpoints aside. The marker comes last, so a kill leaves the rewind to be done."""
    if later := checkpoints.rewind(step):
        log(logging.WARNING, f"rewound to step {step} and set steps {later} aside")
    checkpoints.storage.mark_rewind(None if isinstance(resume, bool) else resume)


def _warn_of_other_ranks(restored: Restored, size: int) -> None:
    text = (
        f"saved on {restored.saved_ranks} ranks and resumed on {size}: an unfinished epoch starts again "
        "from its first batch, and new ranks keep their own random state"
    )
    if differed := [name for name in restored.names_that_differed if name != RUN_STATE_NAME]:
        text += f". {differed} differed by rank: rank r gets rank r % {restored.saved_ranks}'s"
    log(logging.WARNING, text)
