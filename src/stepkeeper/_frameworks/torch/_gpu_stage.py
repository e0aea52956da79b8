"""The way from one GPU to pinned memory: through a stage in spare memory on that GPU, as far as it fits."""

import operator
from collections.abc import Iterator
from typing import Any

import torch

from stepkeeper._frameworks._adapter import Piece

ALIGNMENT = 256

# torch copies a list of tensors in one kernel only for these.
_FUSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64)

# The program's own copies to the host, such as `loss.item()`, wait for at most one packet.
_PACKET_BYTES = 32 << 20
# With many more, the queue of launches would fill and hold up the host.
_MAX_PACKETS = 256


class Route:
    """Every view that the copies need. They take longer to make than the copies to launch, so they are kept.

    They outlive the stage's memory, which is freed and allocated again by resizing its storage.
    """

    def __init__(self, pieces: list[Piece], stage: Any, host: Any) -> None:
        self.stage = stage
        self._targets = [piece.target for piece in pieces]
        self._groups: list[tuple[list[int], list[Any]]] = []  # positions among the pieces, and their places
        self._transfers: list[tuple[Any, Any]] = []
        self._packet_bytes = max(_PACKET_BYTES, len(stage) // _MAX_PACKETS)
        groups, self._direct = _fit(pieces, len(stage))
        for at, positions in groups:
            self._add_group([pieces[position] for position in positions], positions, stage[at:], host)

    def serves(self, pieces: list[Piece]) -> bool:
        targets = [piece.target for piece in pieces]
        return len(targets) == len(self._targets) and all(map(operator.is_, targets, self._targets))

    def take(self, pieces: list[Piece]) -> None:
        """Queue the copies that read the sources."""
        for position in self._direct:
            pieces[position].target.copy_(pieces[position].source, non_blocking=True)
        for positions, places in self._groups:
            sources = [pieces[position].source for position in positions]
            if places[0].dtype in _FUSED_DTYPES:
                torch._foreach_copy_(places, sources)
            else:
                for place, source in zip(places, sources, strict=True):
                    place.copy_(source)

    def send(self) -> None:
        """Queue the copies from the stage to the host."""
        sent_byte, unbroken = self.stage[:1], 0
        for target, source in self._transfers:
            if unbroken + source.nbytes > self._packet_bytes:
                # The copy engine serves another stream only when this one has to wait for a kernel.
                sent_byte.add_(1)
                unbroken = 0
            target.copy_(source, non_blocking=True)
            unbroken += source.nbytes

    def _add_group(self, group: list[Piece], positions: list[int], stage: Any, host: Any) -> None:
        at = 0
        for start, end in _runs(group):
            targets, sources = host[start:end], stage[at : at + end - start]
            self._transfers += zip(
                *(each.split(self._packet_bytes) for each in (targets, sources)), strict=True
            )
            at += end - start
        shapes = [piece.target for piece in group]
        places = torch._utils._unflatten_dense_tensors(stage[:at].view(shapes[0].dtype), shapes)
        self._groups.append((positions, places))


def _fit(pieces: list[Piece], room: int) -> tuple[list[tuple[int, list[int]]], list[int]]:
    """Groups of like pieces that lie end to end in `room` bytes, with their offsets; and the rest."""
    alike: dict[tuple[Any, bool], list[int]] = {}
    for position, piece in sorted(enumerate(pieces), key=lambda each: each[1].start):
        alike.setdefault((piece.source.dtype, piece.source.is_contiguous()), []).append(position)
    groups, direct, end = [], [], 0
    for positions in alike.values():
        end = at = end + -end % ALIGNMENT
        fitting = []
        for position in positions:
            size = pieces[position].end - pieces[position].start
            if end + size <= room:
                end += size
                fitting.append(position)
            else:
                direct.append(position)
        if fitting:
            groups.append((at, fitting))
    return groups, direct


def _runs(group: list[Piece]) -> Iterator[tuple[int, int]]:
    """The unbroken ranges of the host's buffer that the pieces fill."""
    start = end = group[0].start
    for piece in group:
        if piece.start != end:
            yield start, end
            start = piece.start
        end = piece.end
    yield start, end
