"""The arrays of tables. All of one form are the rows of one stack, in which a tied one appears once."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepkeeper._frameworks import Adapter

# So much is stacked at a time, so that no second copy of the whole is ever made.
_BATCH_BYTES, _BATCH_ROWS = 4 << 20, 4096


class Rows(NamedTuple):
    """The source of a stack."""

    adapter: Adapter
    arrays: list[Any]


class _StackCopier(Adapter):
    def copy(self, sources: list[Any], targets: list[Any]) -> None:
        for (adapter, arrays), memory in zip(sources, targets, strict=True):
            count = min(_BATCH_BYTES // arrays[0].nbytes, _BATCH_ROWS) if arrays else 1
            for start in range(0, len(arrays), count):
                batch = adapter.describe(adapter.stack(arrays[start : start + count]))
                adapter.copy([batch.source], [adapter.target(memory[start : start + count], batch.dtype)])


STACK_COPIER = _StackCopier()


def number_rows(
    adapter: Adapter, columns: list[list[Any]], stored: list[Any]
) -> tuple[list[Any], Iterator[NDArray[Any]]]:
    """The distinct arrays of the `columns` in order, and for each column the row of each of its arrays.

    That is -1 for one which is tied to an array that is `stored` by itself.
    """
    arrays = list(itertools.chain(stored, *columns))
    addresses = np.fromiter(map(adapter.address_of, arrays), np.int64, len(arrays))
    _, firsts, inverse = np.unique(addresses, return_index=True, return_inverse=True)
    is_row = np.zeros(len(arrays), bool)
    is_row[firsts] = True
    is_row[: len(stored)] = False
    numbers = (np.cumsum(is_row, dtype=np.int32) - 1)[firsts[inverse]]
    edges = itertools.accumulate(map(len, columns), initial=len(stored))
    rows = list(itertools.compress(arrays, is_row.tolist()))
    return rows, (numbers[start:end] for start, end in itertools.pairwise(edges))
