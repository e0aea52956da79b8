"""A curve over any number of steps, in fixed memory, with its spikes intact."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

COUNT, STEP_SUM, SUM, LOW, HIGH, NOT_FINITE = range(6)
_EMPTY = np.array([[0], [0], [0], [np.inf], [-np.inf], [0]])
_COMBINE = (np.add, np.add, np.add, np.minimum, np.maximum, np.add)


class BinnedCurve:
    """The mean, least and greatest value in each of `size` ranges of steps, which double as needed."""

    def __init__(self, size: int = 512) -> None:
        self.width = 1
        self._table = np.repeat(_EMPTY, size, axis=1)

    def add(self, steps: NDArray[Any], values: NDArray[Any]) -> None:
        if not len(steps):
            return
        while int(steps.max()) >= self.width * self._table.shape[1]:
            self._widen()
        finite = np.isfinite(values)
        np.add.at(self._table[NOT_FINITE], steps[~finite] // self.width, 1.0)
        steps, values = steps[finite], values[finite]
        ranges = steps // self.width
        terms: list[Any] = [1.0, steps.astype(float), values, values, values]
        with np.errstate(over="ignore", invalid="ignore"):
            for row, combine, term in zip(self._table, _COMBINE, terms, strict=False):
                combine.at(row, ranges, term)

    def cut(self, step: int) -> None:
        """Forget the ranges that begin at `step` or later."""
        self._table[:, -(-step // self.width) :] = _EMPTY

    def points(self) -> NDArray[np.float64]:
        """Four rows: step, mean, least and greatest value, for each range that has any."""
        used = self._table[:, self._table[COUNT] > 0]
        mean = (used[SUM] / used[COUNT]).clip(used[LOW], used[HIGH])
        return np.array([used[STEP_SUM] / used[COUNT], mean, used[LOW], used[HIGH]])

    def not_finite_at(self) -> list[int]:
        """The first step of each range that held a NaN or an infinity."""
        return [int(at) * self.width for at in np.flatnonzero(self._table[NOT_FINITE])]

    def to_json(self) -> dict[str, Any]:
        used = np.flatnonzero(self._table[COUNT])
        return {"width": self.width, "used": used.tolist(), "table": self._table[:, used].tolist()}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        """Only a curve of the default size is stored."""
        curve = cls()
        curve.width = max(int(content["width"]), 1)
        curve._table[:, content["used"]] = content["table"]
        return curve

    def _widen(self) -> None:
        halved = [combine(row[::2], row[1::2]) for row, combine in zip(self._table, _COMBINE, strict=True)]
        self._table = np.hstack([halved, np.repeat(_EMPTY, self._table.shape[1] // 2, axis=1)])
        self.width *= 2
