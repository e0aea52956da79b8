"""How often a snapshot is worth its cost."""

import math
import statistics
from collections import deque
from typing import NamedTuple

# The time between crashes, until a run's history says otherwise.
ASSUMED_CRASH_SECS = 3600.0
# Snapshots never take a larger share of the time.
LARGEST_SHARE = 0.02
# What stopping at a boundary and waking the writer's thread cost, however small the state.
LEAST_COST_SECS = 0.001
_ASSUMED_BYTES_PER_SEC = 3e9


class Reliability(NamedTuple):
    """Of a run's earlier attempts."""

    crashes: int = 0
    training_secs: float = 0


class SnapshotInterval:
    """Young's interval, which makes the sum of the snapshots' cost and the work lost to crashes least."""

    def __init__(self, earlier: Reliability, known_cost_secs: float | None, nbytes: int) -> None:
        """Until two are timed, a snapshot costs `known_cost_secs`, or what `nbytes` should."""
        self._earlier = earlier
        self._guess_secs = known_cost_secs or nbytes / _ASSUMED_BYTES_PER_SEC
        self._costs: deque[float] = deque(maxlen=5)
        self._last_secs: float | None = None

    @property
    def cost_secs(self) -> float | None:
        """What a snapshot usually costs, or None until that has been timed."""
        costs = self._costs.copy()
        return statistics.median_low(costs) if costs else None

    def note_cost(self, secs: float) -> None:
        if self._last_secs is not None:  # the first also pays for fresh memory and cold caches
            self._costs.append(secs)
        self._last_secs = secs

    def secs(self, attempt_secs: float) -> float:
        """Until the next snapshot, when this attempt has trained for `attempt_secs`."""
        crashes, training_secs = self._earlier.crashes, self._earlier.training_secs + attempt_secs
        crash_secs = training_secs / crashes if crashes else max(training_secs, ASSUMED_CRASH_SECS)
        usual_secs = max(self.cost_secs or self._guess_secs, LEAST_COST_SECS)
        last_secs = max(self._last_secs or usual_secs, LEAST_COST_SECS)
        return max(math.sqrt(2 * usual_secs * crash_secs), last_secs / LARGEST_SHARE)
