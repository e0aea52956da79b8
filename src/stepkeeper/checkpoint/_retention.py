"""Which checkpoints to keep. Each manifest records why, so a restart with other arguments loses none."""

import math
from collections import defaultdict
from collections.abc import Iterable

from stepkeeper._base import optional, whole_number

from ._catalog import CheckpointInfo, Checkpoints, last_sound_step
from ._format import KeepReason
from ._snapshot import NAN

ALL, MILESTONE, BEST = "all", "milestone", "best"
DROPPED = "dropped"  # it is the last to hold a name that the program has dropped from its state
UNKNOWN = "unknown"  # release 0.1 recorded no reason, so any of its checkpoints may be an archive's

Rule = tuple[str, str]  # a metric's name, and "min" or "max"
Score = tuple[int, float]  # a step, and its value of the metric


def is_better(rule: Rule, value: float, other: float | None) -> bool:
    """NaN is never better, and a tie goes to the earlier one."""
    if math.isnan(value):
        return False
    if other is None:
        return True
    return value < other if rule[1] == "min" else value > other


class Retention:
    """The last `keep`, or with None all; the best by `best`; and each step that is a multiple of `every`."""

    def __init__(self, keep: int | None, best: Rule | None, every: int | None) -> None:
        self.keep = optional(whole_number, keep, "keep", 1, ", or None to keep all")
        self.every = optional(whole_number, every, "keep_every", 1)
        self.best: Rule | None = None
        self._last_with_a_name: set[KeepReason] = set()
        match best:
            case [str(name), "min" | "max" as mode]:  # also a list, from a configuration file
                self.best = name, mode
            case _ if best is not None:
                example = '("val_loss", "min") or ("accuracy", "max")'
                raise ValueError(f"keep_best must be like {example}; got {best!r}")

    def is_milestone(self, step: int) -> bool:
        return self.every is not None and step % self.every == 0

    def keep_for_dropped_name(self, step: int) -> None:
        self._last_with_a_name.add(KeepReason(step, DROPPED))

    def rule_for(self, checkpoints: Checkpoints) -> Rule | None:
        """The rule that says which is the best: ours, or else the one that chose a checkpoint last."""
        return self.best or next(reversed(_contenders(checkpoints)), None)

    def best_step(self, checkpoints: Checkpoints) -> int | None:
        rule = self.rule_for(checkpoints)
        best = _best_sound(rule, checkpoints) if rule else None
        return best[0] if best else None

    def score_to_beat(self, checkpoints: Checkpoints) -> Score | None:
        """What a value must be better than for its checkpoint to be kept."""
        if self.best is None:
            return None
        chosen = _chosen(self.best, _contenders(checkpoints).get(self.best, []), checkpoints)
        return best_of(self.best, [*_sound(checkpoints), *chosen], checkpoints)

    def reasons_to_record(self, step: int, new: CheckpointInfo, earlier: Checkpoints) -> list[KeepReason]:
        """Why the checkpoint of `step` is kept, and the reasons that earlier ones do not record."""
        checkpoints = earlier | {step: new}
        reasons = _reasons(earlier) | {row for row in self._last_with_a_name if row.step in earlier}
        if self.keep is None:
            reasons |= {KeepReason(each, ALL) for each in checkpoints}
        reasons |= {KeepReason(each, MILESTONE) for each in checkpoints if self.is_milestone(each)}
        if self.best:
            # The value that came with the first diverged checkpoint is of the weights before the update.
            onsets = {info.diverged.since for info in checkpoints.values() if info.diverged}
            rivals = [each for each in checkpoints if each not in onsets or not checkpoints[each].diverged]
            chosen = _chosen(self.best, rivals, checkpoints)
            reasons |= {KeepReason(each, BEST, *self.best) for each in chosen}
        return sorted(row for row in reasons if row not in _own_reasons(row.step, checkpoints[row.step]))

    def surplus(self, checkpoints: Checkpoints) -> list[int]:
        """The steps to delete, the oldest first."""
        if self.keep is None:
            return []
        protected = _protected(checkpoints, _reasons(checkpoints))
        # A crash that repeats must not push out the checkpoints from before whatever causes it.
        if checkpoints and checkpoints[max(checkpoints)].rescued:
            protected |= {step for step, info in checkpoints.items() if not info.rescued}
        return [step for step in list(checkpoints)[: -self.keep] if step not in protected]

    def deciding(self, checkpoints: Checkpoints) -> set[int]:
        """The steps that can bear on a later checkpoint, or on what is deleted. The rest stay for good."""
        if last_sound_step(checkpoints) != max(checkpoints):
            return set(checkpoints)
        reasons, contenders = _reasons(checkpoints), _contenders(checkpoints)
        own = {
            row for step, info in checkpoints.items() for row in _own_reasons(step, info) if row.step == step
        }
        steps = set(checkpoints) - {row.step for row in own if row.why != BEST}
        steps |= {row.step for row in reasons - own}
        steps |= {step for step, info in checkpoints.items() if info.diverged}
        steps.update(list(checkpoints)[-(self.keep or 1) :])
        for rule, chosen in contenders.items():
            steps |= {chosen[-1], *_chosen(rule, chosen, checkpoints)}
        for rule in filter(None, [self.best, *contenders]):
            steps |= _chosen(rule, list(checkpoints), checkpoints)
        return steps

    def spare(self, checkpoints: Checkpoints, is_lasting: bool) -> list[int]:
        """The steps that may make room on a full disk, the oldest first. The newest is never among them.

        Unless the shortage `is_lasting`, they are only those that one more checkpoint would push out.
        """
        if self.keep is None:
            return []
        reasons, older = _reasons(checkpoints), list(checkpoints)[:-1]
        if is_lasting:
            reasons -= self._expendable_of_0_1(checkpoints, reasons)
        else:
            older = older[: max(len(checkpoints) - self.keep + 1, 0)]
        protected = _protected(checkpoints, reasons)
        if best := self.best and _best_sound(self.best, checkpoints):
            protected.add(best[0])
        return [step for step in older if step not in protected and not self.is_milestone(step)]

    def _expendable_of_0_1(self, checkpoints: Checkpoints, reasons: set[KeepReason]) -> set[KeepReason]:
        """The checkpoints of release 0.1 that look like its last `keep`, once a newer one is free of NaN."""
        scanned = (each.not_finite for each in checkpoints.values() if not each.diverged)
        if not any(rows is not None and all(row.worst < NAN for row in rows) for rows in scanned):
            return set()
        unknown = {row.step for row in reasons if row.why == UNKNOWN}
        # Unless our own rule speaks of a metric, either end of it may have been the best.
        for name in {name for step in unknown for name in checkpoints[step].metrics}:
            modes = [self.best[1]] if self.best and self.best[0] == name else ["min", "max"]
            ends = [best_of((name, mode), unknown, checkpoints) for mode in modes]
            unknown -= {end[0] for end in ends if end}
        return {KeepReason(step, UNKNOWN) for step in unknown} if len(unknown) <= (self.keep or 0) else set()


def _best_sound(rule: Rule, checkpoints: Checkpoints) -> Score | None:
    return best_of(rule, _sound(checkpoints), checkpoints)


def best_of(rule: Rule, steps: Iterable[int], checkpoints: Checkpoints) -> Score | None:
    found = None
    for step in sorted(steps):
        value = checkpoints[step].metrics.get(rule[0], math.nan)
        if is_better(rule, value, found[1] if found else None):
            found = step, value
    return found


def metrics_of_a_resave(step: int, given: dict[str, float] | None, earlier: Checkpoints) -> dict[str, float]:
    """A step that is saved again keeps its metrics if none are given, and always those that chose it."""
    old = earlier[step].metrics if step in earlier else {}
    if given is None:
        return old
    decisive = {rule[0] for rule, steps in _contenders(earlier).items() if step in steps} if old else set()
    return {name: value for name, value in old.items() if name in decisive} | given


def _sound(checkpoints: Checkpoints) -> list[int]:
    return [step for step, info in checkpoints.items() if not info.diverged]


def _own_reasons(step: int, info: CheckpointInfo) -> list[KeepReason]:
    return [KeepReason(step, UNKNOWN)] if info.kept is None else info.kept


def _reasons(checkpoints: Checkpoints) -> set[KeepReason]:
    recorded = (row for step, info in checkpoints.items() for row in _own_reasons(step, info))
    return {row for row in recorded if row.step in checkpoints}


def _contenders(checkpoints: Checkpoints) -> dict[Rule, list[int]]:
    """The steps that each rule has chosen at some time. The rule that chose one last comes last."""
    contenders: dict[Rule, list[int]] = defaultdict(list)
    for row in sorted(row for row in _reasons(checkpoints) if row.why == BEST):
        contenders[row.metric, row.mode].append(row.step)
    return dict(sorted(contenders.items(), key=lambda item: item[1][-1]))


def _chosen(rule: Rule, steps: list[int], checkpoints: Checkpoints) -> set[int]:
    """Of `steps`, the best sound one, and for as long as the run stays diverged the best of all.

    The values that made it count as diverged may be meant, and then that one could not be had again.
    """
    scores = [best_of(rule, [step for step in steps if not checkpoints[step].diverged], checkpoints)]
    if checkpoints and checkpoints[max(checkpoints)].diverged:
        scores.append(best_of(rule, steps, checkpoints))
    return {score[0] for score in scores if score}


def _protected(checkpoints: Checkpoints, reasons: set[KeepReason]) -> set[int | None]:
    protected: set[int | None] = {row.step for row in reasons if row.why != BEST}
    for rule, steps in _contenders(checkpoints).items():
        protected |= _chosen(rule, steps, checkpoints)
    return protected | {last_sound_step(checkpoints)}
