"""What a checkpoint stores of the run itself, beside the user's state, and how a run resumes from it."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any, NotRequired, TypedDict

from stepkeeper._base import log
from stepkeeper._data import DataPosition, PositionState
from stepkeeper._history import MetricsState, Recorder
from stepkeeper._loop import JobsState, RunContext, Unlisted, UnlistedState, rebuilt_names, saved_unlisted
from stepkeeper._ranks import Team
from stepkeeper.checkpoint import (
    RUN_STATE_NAME,
    CheckpointError,
    CheckpointManager,
    Reader,
    SignatureMismatchError,
    Storage,
    check_names,
    plan_restore,
)

from ._edits import Edits
from ._resizing import plan_for_rank, warn_of_other_ranks

State = MutableMapping[str, Any]  # the user's: names, and what is saved under them


class Companions(TypedDict, total=False):
    """What is kept outside the checkpoints and must stay in step with them. Only rank 0 has any."""

    metrics: MetricsState


class RunState(TypedDict):
    epoch: int
    looped: bool  # in a loop of ours, as opposed to calling `end_step`
    save_secs: float | None  # from snapshot to commit, for the next attempt's time limit
    jobs: JobsState
    position: PositionState
    companions: Companions
    unlisted: NotRequired[UnlistedState]
    built: NotRequired[str]  # `Edits.record`


@dataclasses.dataclass
class _Names:
    """How the names of the state compare with those of the checkpoint."""

    restored: dict[str, Any] = dataclasses.field(default_factory=dict)  # with their values
    added: list[str] = dataclasses.field(default_factory=list)
    dropped: list[str] = dataclasses.field(default_factory=list)


def collect_state(
    state: State,
    position: DataPosition,
    unlisted: Unlisted,
    edits: Edits,
    recorder: Recorder,
    jobs: JobsState,
    save_secs: float | None,
) -> State:
    """All that a checkpoint stores. Called on the training thread."""
    own = RunState(
        epoch=recorder.context.counters.epoch,
        looped=position.has_looped,
        save_secs=save_secs,
        jobs=jobs,
        position=position.state(),
        unlisted=unlisted.saved(),
        built=edits.record(recorder.context.counters.step),
        companions={"metrics": recorder.state()} if recorder.context.leads else {},
    )
    return {**state, RUN_STATE_NAME: own}


def check_state(state: State) -> None:
    check_names(state)
    if RUN_STATE_NAME in state:
        raise ValueError(f"the name {RUN_STATE_NAME!r} holds the run's own state; choose another")


def resume_run(
    context: RunContext,
    checkpoints: CheckpointManager,
    state: State,
    position: DataPosition,
    edits: Edits,
    resume: bool | int,
) -> RunState | None:
    """All ranks call it. Returns the run's own state, if there was a checkpoint."""
    team = context.team
    asked = team.decide("open", lambda: _step_to_restore(checkpoints.storage, resume))
    if not context.is_alone:
        _check_shared(checkpoints.storage, team)
    names = _Names()
    plan = functools.partial(_plan, state=state, edits=edits, names=names)
    restored = checkpoints.restore(lambda reader: plan_for_rank(reader, team, state, plan), asked)
    if restored is None:
        checkpoints.survey(0)
        return None
    team.decide("open", lambda: _go_on_from(checkpoints, restored.step, resume))
    checkpoints.survey(restored.step)
    own: RunState = names.restored.pop(RUN_STATE_NAME)
    if names.dropped:
        checkpoints.retention.keep_for_dropped_name(restored.step)
    if context.leads:
        _tell_of_names(names, restored.step)
    state.update(names.restored)
    apply = functools.partial(edits.apply, restored.step, compares_values=restored.saved_ranks == team.size)
    team.agree("open", apply, lambda _: None)
    context.counters.resume(restored.step, own["epoch"])
    if restored.saved_ranks == team.size:
        position.resume(own["position"])
    else:
        _resume_on_other_ranks(context, position, own, restored.saved_ranks, restored.names_that_differed)
    return own


def _resume_on_other_ranks(
    context: RunContext, position: DataPosition, own: RunState, saved_ranks: int, differed: Iterable[str]
) -> None:
    """`differed` has the names whose values were not the same on all the ranks that saved."""
    team = context.team
    starts_again = team.agree("open", lambda: position.is_lost_elsewhere(own["position"]), any)
    position.resume_elsewhere(own["position"], team.rank < saved_ranks, starts_again)
    if context.leads:
        names = [name for name in differed if name != RUN_STATE_NAME]
        unlisted = saved_unlisted(own["unlisted"]) if "unlisted" in own else []
        warn_of_other_ranks(saved_ranks, team.size, names, unlisted, starts_again)


def _plan(reader: Reader, state: State, edits: Edits, names: _Names) -> Callable[[], None]:
    """Fill in `names`, and plan their restore."""
    own: State = {RUN_STATE_NAME: None}
    plan_restore(reader, own)()
    revisions = edits.plan(own[RUN_STATE_NAME].get("built"))
    others = [name for name in reader.trees if name not in (*state, RUN_STATE_NAME)]
    names.added = [name for name in state if name not in reader.trees]
    names.dropped = [name for name in others if _was_dropped(reader, name, edits.names_before)]
    # The program may have added names to its state as it trained.
    names.restored = {name: value for name, value in state.items() if name in reader.trees}
    names.restored |= {name: None for name in others if name not in names.dropped}
    unlisted = own[RUN_STATE_NAME].get("unlisted")
    has_variables = unlisted and (unlisted["unsaved"] or saved_unlisted(unlisted))
    if not names.restored and (names.dropped or (names.added and not has_variables)):
        why = f"it has {names.dropped!s:.500}, and the state has {list(state)!s:.500}"
        advice = "Give them the same names or, to start afresh, choose another directory"
        raise SignatureMismatchError(f"nothing of the checkpoint {reader.location!r} fits: {why}. {advice}")
    rebuilt = rebuilt_names(unlisted["variables"] if unlisted else {})
    apply = plan_restore(reader, names.restored, rebuilt, revisions, edits.added_keys)

    def apply_all() -> None:
        apply()
        names.restored.update(own)

    return apply_all


def _was_dropped(reader: Reader, name: str, names_before: list[str] | None) -> bool:
    """Of a name that only the checkpoint has. Release 0.1 did not record which ones training had added."""
    if names_before is not None:
        return name in names_before
    try:
        plan_restore(reader, {name: None})
    except SignatureMismatchError:
        return True
    return False


def _tell_of_names(names: _Names, step: int) -> None:
    changes = []
    if names.added:
        changes.append(f"{names.added!s:.500} is new, and starts from the program's value")
    if names.dropped:
        changes.append(
            f"{names.dropped!s:.500} is left out, so step {step:,}, which has it, is kept for good"
        )
    if changes:
        log.warning(f"the state has other names than the checkpoint: {'; '.join(changes)}")


def _step_to_restore(storage: Storage, resume: bool | int) -> int | None:
    """None stands for the newest."""
    steps = list(storage.committed())
    if resume is False and steps:
        why = f"resume=False, but {storage.location!r} has a checkpoint of step {steps[-1]}"
        raise CheckpointError(f"{why}: choose another directory, or move that one away")
    if isinstance(resume, bool):
        return None
    if steps and (marker := storage.rewind_marker(resume)):
        if steps[-1] != resume:
            again = f"to rewind once more, delete {marker}"
            log.warning(f"resume={resume} has rewound this run before, so it goes on; {again}")
        return None
    return resume


def _check_shared(storage: Storage, team: Team) -> None:
    def judge(seen: list[bool]) -> None:
        if blind := [rank for rank, sees in enumerate(seen) if not sees]:
            advice = "all ranks need the same directory: in a bucket, or on a file system that they share"
            raise CheckpointError(f"ranks {blind} do not see rank 0's {storage.location!r}: {advice}")

    token = team.decide("open", storage.claim_token)
    team.agree("open", lambda: team.rank == 0 or storage.join(token), judge)


def _go_on_from(checkpoints: CheckpointManager, step: int, resume: bool | int) -> None:
    """Set the later checkpoints aside. The marker comes last, so a kill leaves the rewind to be done."""
    if later := checkpoints.rewind(step):
        log.warning(f"rewound to step {step} and set steps {later} aside")
    checkpoints.storage.mark_rewind(None if isinstance(resume, bool) else resume)
