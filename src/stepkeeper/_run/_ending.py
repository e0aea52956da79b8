"""How an attempt ended, as its record tells it."""

from stepkeeper._history._records import RANK_ERROR, Ending
from stepkeeper._run._attempt import Attempt
from stepkeeper.coordinator import Preempted, StopReason, _errors
from stepkeeper.coordinator._reasons import EARLY_END_STATUS

MAX_DETAIL = 500


def ending_of(attempt: Attempt, cause: BaseException | StopReason | None) -> Ending:
    """`cause` is what left the `with` block, or why the process ends without leaving it."""
    team = attempt.team
    # What ends this rank may be only the echo of another's failure, such as a broken connection.
    if team.verdict and not team.verdict.startswith(f"rank {team.rank} failed"):
        kind, detail = "error", RANK_ERROR + team.verdict
    else:
        kind, detail = _own_ending(attempt, cause)
    if len(detail) > MAX_DETAIL:  # a DataLoader worker's error has its cause after a traceback
        detail = f"{detail[: MAX_DETAIL // 2 - 5]} ... {detail[-MAX_DETAIL // 2 :]}"
    return Ending(kind, detail)


def stands_at_its_checkpoint(attempt: Attempt) -> bool:
    """False if a restart will do again some of what was done since, such as a step that failed."""
    saved_step = attempt.saver.saved_step if attempt.saver else None
    if attempt.counters.step != (saved_step or 0) or attempt.boundary.errors.is_torn:
        return False
    return not attempt.driver.was_stopped_in_mid_epoch


def _own_ending(attempt: Attempt, cause: BaseException | StopReason | None) -> tuple[str, str]:
    match cause:
        case None:
            if caught := attempt.boundary.errors.description():
                return "error", caught
            reason = attempt.boundary.reason
            return "requested" if reason and reason.kind == "requested" else "finished", ""
        case StopReason():
            return cause.kind, cause.detail
        case Preempted():
            kinds = (kind for kind, status in EARLY_END_STATUS.items() if status == cause.code)
            return next(kinds, "signal"), cause.detail
        case KeyboardInterrupt():
            return "signal", "SIGINT"
        case SystemExit():
            return "exit", f"sys.exit({cause.code!r})"
    return "error", _errors.describe(cause)
