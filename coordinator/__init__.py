"""Stopping together: the stop state and its reason, errors, members and `join`."""

from stepkeeper.coordinator._async_wait import shielded, wait_async
from stepkeeper.coordinator._coordinator import Coordinator, control_of, report_error
from stepkeeper.coordinator._errors import asyncio_cancellation, claim_errors, is_cancellation
from stepkeeper.coordinator._exit import arm_exit, outrun_stuck_threads, report_at_exit, running_loopers
from stepkeeper.coordinator._members import Member, current_member
from stepkeeper.coordinator._reasons import (
    EARLY_ENDS,
    EXIT_STATUS,
    OutOfRangeError,
    Preempted,
    RankError,
    StopReason,
)
from stepkeeper.coordinator._signals import DEFAULT_SIGNALS
from stepkeeper.coordinator._stop import Stop

__all__ = ["Coordinator", "OutOfRangeError", "Preempted", "RankError", "StopReason"]
