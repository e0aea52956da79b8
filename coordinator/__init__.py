"""Stopping together: the stop state and its reason, errors, members and `join`."""

from ._async_wait import shielded, wait_async
from ._coordinator import Coordinator, control_of, report_error
from ._errors import asyncio_cancellation, claim_errors, is_cancellation
from ._exit import arm_exit, outrun_stuck_threads, report_at_exit, running_loopers
from ._members import Member, current_member
from ._reasons import EARLY_ENDS, EXIT_STATUS, OutOfRangeError, Preempted, RankError, StopReason
from ._signals import DEFAULT_SIGNALS
from ._stop import Stop

__all__ = ["Coordinator", "OutOfRangeError", "Preempted", "RankError", "StopReason"]
