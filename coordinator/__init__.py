"""Stopping together: the stop state and its reason, errors, members and `join`."""

from stepkeeper.coordinator._coordinator import Coordinator
from stepkeeper.coordinator._reasons import OutOfRangeError, Preempted, StopReason
from stepkeeper.coordinator._team import RankError

__all__ = ["Coordinator", "OutOfRangeError", "Preempted", "RankError", "StopReason"]
