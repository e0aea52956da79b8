"""How an attempt ended, as its record tells it."""

from stepkeeper._base import describe
from stepkeeper._history import MAX_DETAIL, RANK_ERROR, Ending
from stepkeeper._loop import Shutdown
from stepkeeper._ranks import Team
from stepkeeper.coordinator import EARLY_ENDS, Preempted, StopReason


def ending_of(cause: BaseException | StopReason | None, team: Team, shutdown: Shutdown | None) -> Ending:
    """`cause` is what left the `with` block, or why the process ends without leaving it."""
    if team.blames_another_rank:
        kind, detail = "error", RANK_ERROR + team.verdict
    else:
        kind, detail = _own_ending(cause, shutdown)
    if len(detail) > MAX_DETAIL:  # a DataLoader worker's error has its cause after a traceback
        detail = f"{detail[: MAX_DETAIL // 2 - 5]} ... {detail[-MAX_DETAIL // 2 :]}"
    return Ending(kind, detail)


def _own_ending(cause: BaseException | StopReason | None, shutdown: Shutdown | None) -> tuple[str, str]:
    match cause:
        case None if shutdown and (caught := shutdown.errors.description()):
            return "error", caught
        case None if shutdown and shutdown.reason and shutdown.reason.kind == "requested":
            return "requested", ""
        case None:
            return "finished", ""
        case StopReason():
            return cause.kind, cause.detail
        case Preempted():
            return EARLY_ENDS.get(cause.code, "signal"), cause.detail
        case KeyboardInterrupt():
            return "signal", "SIGINT"
        case SystemExit():
            return "exit", f"sys.exit({cause.code!r})"
    return "error", describe(cause)
