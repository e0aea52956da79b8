"""Which checkpoints to keep. Each manifest records why, so a restart with other arguments loses none."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from stepkeeper.checkpoint._catalog import Summaries, Summary, last_sound_step
from stepkeeper.checkpoint._format._manifest import Kept
from stepkeeper.checkpoint._snapshot._not_finite import NAN

ALL, MILESTONE, BEST = "all", "milestone", "best"
UNKNOWN = "unknown"  # release 0.1 recorded no reason, so any of its checkpoints may be an archive's

Rule = tuple[str, str]  # a metric's name, and "min" or "max"
Score = tuple[int, float]  # a step, and its value of the metric


def is_better(rule: Rule, value: float, other: float | None) -> bool:
    """NaN is never better, and a tie goes to the earlier one."""
    if math.isnan(value):
        return False
    return other is None or (value < other if rule[1] == "min" else value > other)


@dataclass(frozen=True)
class Retention:
    """The last `keep`, or with None all; the best by `best`; and each step that is a multiple of `every`."""

    keep: int | None
    best: Rule | None
    every: int | None = None

    def __post_init__(self) -> None:
        if self.keep is not None and (type(self.keep) is not int or self.keep < 1):
            raise ValueError(f"keep must be 1 or more, or None to keep all; got {self.keep!r}")
        if self.every is not None and (type(self.every) is not int or self.every < 1):
            raise ValueError(f"keep_every must be a whole number of steps, 1 or more; got {self.every!r}")
        match self.best:
            case None:
                pass
            case [str(), "min" | "max"]:
                object.__setattr__(self, "best", tuple(self.best))  # a list, from a configuration file
            case _:
                raise ValueError(
                    f'keep_best must be like ("val_loss", "min") or ("accuracy", "max"); got {self.best!r}'
                )

    def is_milestone(self, step: int) -> bool:
        return self.every is not None and step % self.every == 0

    def rule_for(self, summaries: Summaries) -> Rule | None:
        """The rule that says which is the best: ours, or else the one that chose a checkpoint last."""
        return self.best or next(reversed(_contenders(summaries)), None)

    def best_step(self, summaries: Summaries) -> int | None:
        rule = self.rule_for(summaries)
        best = _best_sound(rule, summaries) if rule else None
        return best[0] if best else None

    def score_to_beat(self, summaries: Summaries) -> Score | None:
        """What a value must be better than for its checkpoint to be kept."""
        if self.best is None:
            return None
        chosen = _chosen(self.best, _contenders(summaries).get(self.best, []), summaries)
        return best_of(self.best, [*_sound(summaries), *chosen], summaries)

    def reasons_to_record(self, step: int, new: Summary, earlier: Summaries) -> list[Kept]:
        """Why the checkpoint of `step` is kept, and the reasons that earlier ones do not record."""
        summaries = earlier | {step: new}
        reasons = _reasons(earlier)
        if self.keep is None:
            reasons |= {Kept(each, ALL) for each in summaries}
        reasons |= {Kept(each, MILESTONE) for each in summaries if self.is_milestone(each)}
        if self.best:
            # The value that came with the first diverged checkpoint is of the weights before the update.
            onsets = {summary.diverged.since for summary in summaries.values() if summary.diverged}
            rivals = [each for each in summaries if each not in onsets or not summaries[each].diverged]
            reasons |= {Kept(each, BEST, *self.best) for each in _chosen(self.best, rivals, summaries)}
        return sorted(row for row in reasons if row not in _own_reasons(row.step, summaries[row.step]))

    def surplus(self, summaries: Summaries) -> list[int]:
        """The steps to delete, the oldest first."""
        if self.keep is None:
            return []
        protected = _protected(summaries, _reasons(summaries))
        return [step for step in list(summaries)[: -self.keep] if step not in protected]

    def spare(self, summaries: Summaries, is_lasting: bool) -> list[int]:
        """The steps that may make room on a full disk, the oldest first. The newest is never among them.

        Unless the shortage `is_lasting`, they are only those that one more checkpoint would push out.
        """
        if self.keep is None:
            return []
        reasons, older = _reasons(summaries), list(summaries)[:-1]
        if is_lasting:
            reasons -= self._expendable_of_release_0_1(summaries, reasons)
        else:
            older = older[: max(len(summaries) - self.keep + 1, 0)]
        protected = _protected(summaries, reasons)
        if best := self.best and _best_sound(self.best, summaries):
            protected.add(best[0])
        return [step for step in older if step not in protected and not self.is_milestone(step)]

    def _expendable_of_release_0_1(self, summaries: Summaries, reasons: set[Kept]) -> set[Kept]:
        """Its checkpoints that look like no more than its last `keep`, once a newer one is free of NaN."""
        scanned = (each.not_finite for each in summaries.values() if not each.diverged)
        if not any(rows is not None and all(row.worst < NAN for row in rows) for rows in scanned):
            return set()
        unknown = {row.step for row in reasons if row.why == UNKNOWN}
        # Unless our own rule speaks of a metric, either end of it may have been the best.
        for name in {name for step in unknown for name in summaries[step].metrics}:
            modes = [self.best[1]] if self.best and self.best[0] == name else ["min", "max"]
            ends = [best_of((name, mode), unknown, summaries) for mode in modes]
            unknown -= {end[0] for end in ends if end}
        return {Kept(step, UNKNOWN) for step in unknown} if len(unknown) <= (self.keep or 0) else set()


def _best_sound(rule: Rule, summaries: Summaries) -> Score | None:
    return best_of(rule, _sound(summaries), summaries)


def best_of(rule: Rule, steps: Iterable[int], summaries: Summaries) -> Score | None:
    found = None
    for step in sorted(steps):
        value = summaries[step].metrics.get(rule[0], math.nan)
        if is_better(rule, value, found[1] if found else None):
            found = step, value
    return found


def metrics_of_a_resave(step: int, given: dict[str, float] | None, earlier: Summaries) -> dict[str, float]:
    """A step that is saved again keeps its metrics if none are given, and always those that chose it."""
    old = earlier[step].metrics if step in earlier else {}
    if given is None:
        return old
    decisive = {rule[0] for rule, steps in _contenders(earlier).items() if step in steps} if old else set()
    return {name: value for name, value in old.items() if name in decisive} | given


def _sound(summaries: Summaries) -> list[int]:
    return [step for step, summary in summaries.items() if not summary.diverged]


def _own_reasons(step: int, summary: Summary) -> list[Kept]:
    return [Kept(step, UNKNOWN)] if summary.kept is None else summary.kept


def _reasons(summaries: Summaries) -> set[Kept]:
    recorded = (row for step, summary in summaries.items() for row in _own_reasons(step, summary))
    return {row for row in recorded if row.step in summaries}


def _contenders(summaries: Summaries) -> dict[Rule, list[int]]:
    """The steps that each rule has chosen at some time. The rule that chose one last comes last."""
    contenders: dict[Rule, list[int]] = defaultdict(list)
    for row in sorted(row for row in _reasons(summaries) if row.why == BEST):
        contenders[row.metric, row.mode].append(row.step)
    return dict(sorted(contenders.items(), key=lambda item: item[1][-1]))


def _chosen(rule: Rule, steps: list[int], summaries: Summaries) -> set[int]:
    """Of `steps`, the best sound one, and for as long as the run stays diverged the best of all.

    The values that made it count as diverged may be meant, and then that one could not be had again.
    """
    scores = [best_of(rule, [step for step in steps if not summaries[step].diverged], summaries)]
    if summaries and summaries[max(summaries)].diverged:
        scores.append(best_of(rule, steps, summaries))
    return {score[0] for score in scores if score}


def _protected(summaries: Summaries, reasons: set[Kept]) -> set[int | None]:
    protected: set[int | None] = {row.step for row in reasons if row.why != BEST}
    for rule, steps in _contenders(summaries).items():
        protected |= _chosen(rule, steps, summaries)
    return protected | {last_sound_step(summaries)}
