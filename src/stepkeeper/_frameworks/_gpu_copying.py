"""What a snapshot asks of a library whose arrays are on GPUs."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


class Piece(NamedTuple):
    """A tensor on a GPU, and its place in the buffer both in bytes and as a tensor."""

    start: int
    end: int
    source: Any
    target: Any


class GpuCopier(Protocol):
    """Copies from GPUs into one buffer, in the background."""

    def __init__(self, buffer: Bytes) -> None: ...

    @staticmethod
    def takes(source: Any) -> bool: ...

    @staticmethod
    def copy_now(pieces: list[Piece]) -> None: ...

    def start(self, pieces: list[Piece]) -> None: ...

    def wait(self) -> None: ...

    def close(self) -> None: ...
