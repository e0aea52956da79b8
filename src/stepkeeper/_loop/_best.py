"""`keep_best`: whether a value that was just logged deserves a checkpoint."""

from typing import Any

from stepkeeper._base import log
from stepkeeper.checkpoint import CheckpointManager, Score, is_better

from ._context import RunContext
from ._proposal import RankProposal


class BestValue:
    def __init__(self, context: RunContext, checkpoints: CheckpointManager) -> None:
        self._context, self._counters, self._checkpoints = context, context.counters, checkpoints
        self._rule = checkpoints.retention.best
        self._logged: Any = None
        self._accepted: Score | None = None  # the last value that beat the best
        self._committed_step = -1  # of the last checkpoint with such a value
        self.name = self._rule[0] if self._rule else None
        self.was_logged_in_training = False  # on the training thread, since the last meeting

    def note(self, value: Any) -> None:
        """`value` may still be on a device, so it is read later."""
        self._logged = value
        if self._context.on_training_thread():
            self.was_logged_in_training = True
        self._counters.alert()

    def candidate(self) -> float | None:
        """The value that was logged last, if it beats the best so far."""
        if self._logged is None or self._rule is None:
            return None
        value, best = float(self._logged), self.score_to_beat()
        best_value = best[1] if best else None
        self._logged = candidate = value if is_better(self._rule, value, best_value) else None
        return candidate

    def note_meeting(self, agreed: RankProposal) -> bool:
        """Return whether this step is the best so far, and must be saved."""
        self.was_logged_in_training = False
        if agreed.best is None:
            return False
        self._logged = None
        if agreed.torn:
            why = "an error has cut a step or a job short, and the state may be half updated"
            log.warning(f"step {self._counters.step:,} is not kept as the best: {why}")
            return False
        self._accepted = self._counters.step, agreed.best
        return True

    def note_commit(self, step: int) -> None:
        self._committed_step = step

    def score_to_beat(self) -> Score | None:
        """Once a value's checkpoint is written, the storage decides: it may turn out to have diverged."""
        if self._accepted and self._accepted[0] > self._committed_step:
            return self._accepted
        return self._checkpoints.best.score_to_beat

    def metrics(self) -> dict[str, float] | None:
        """What a checkpoint of this step stores, if the step is the best."""
        if self.name and self._accepted and self._accepted[0] == self._counters.step:
            return {self.name: self._accepted[1]}
        return None
