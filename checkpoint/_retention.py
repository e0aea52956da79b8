"""Which checkpoints to keep."""

import math
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Retention:
    """The last `keep`, or with None all; and the best by `best`, a metric's name and "min" or "max"."""

    keep: int | None
    best: tuple[str, str] | None

    def __post_init__(self) -> None:
        if self.keep is not None and (type(self.keep) is not int or self.keep < 1):
            raise ValueError(f"keep must be 1 or more, or None to keep all; got {self.keep!r}")
        match self.best:
            case None | [str(), "min" | "max"]:
                pass
            case _:
                raise ValueError(
                    f'keep_best must be like ("val_loss", "min") or ("accuracy", "max"); got {self.best!r}'
                )

    def is_better(self, value: float, other: float | None) -> bool:
        """NaN is never better, and a tie goes to the earlier one."""
        if self.best is None or math.isnan(value):
            return False
        return other is None or (value < other if self.best[1] == "min" else value > other)

    def best_of(self, metrics: Mapping[int, Mapping[str, float]]) -> tuple[int, float] | None:
        """The best step and its value, given each step's metrics."""
        found = None
        for step in sorted(metrics) if self.best else ():
            value = metrics[step].get(self.best[0] if self.best else "", math.nan)
            if self.is_better(value, found[1] if found else None):
                found = step, value
        return found

    def surplus(self, metrics: Mapping[int, Mapping[str, float]]) -> list[int]:
        best = self.best_of(metrics)
        older = [] if self.keep is None else sorted(metrics)[: -self.keep]
        return [step for step in older if best is None or step != best[0]]
