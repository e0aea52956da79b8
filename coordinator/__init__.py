"""Stopping together: the stop state and its reason, errors, members and `join`."""

from stepkeeper._ranks._team import RankError
from stepkeeper.coordinator._coordinator import Coordinator
from stepkeeper.coordinator._reasons import OutOfRangeError, Preempted, StopReason

__all__ = ["Coordinator", "OutOfRangeError", "Preempted", "RankError", "StopReason"]
