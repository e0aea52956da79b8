"""Copying tensors off GPUs so that training can neither tear the copy nor be held up by it for long.

They are first copied to spare memory on their own GPU, which is tens of times quicker than the bus. From
there they travel to the host beside the next steps.
"""

from typing import Any

import torch

from stepkeeper._frameworks._adapter import Bytes, Piece
from stepkeeper._frameworks.torch._gpu_stage import ALIGNMENT, Route
from stepkeeper._frameworks.torch._pinned import Pinned
from stepkeeper.stats import cuda

_PINNED_UNIT = 2 << 20  # a huge page


class Downloader:
    """Copies into one buffer, and pins as much of it as the GPUs write to."""

    def __init__(self, buffer: Bytes) -> None:
        self._buffer = buffer
        self._pinned: Pinned | None = None
        self._lanes: dict[int, _Lane] = {}

    @staticmethod
    def takes(source: Any) -> bool:
        return bool(source.is_cuda)

    @staticmethod
    def copy_now(pieces: list[Piece]) -> None:
        """Copy into memory that is not pinned."""
        for gpu, own in _by_gpu(pieces).items():
            torch.cuda.synchronize(gpu)
            torch._foreach_copy_([piece.target for piece in own], [piece.source for piece in own])

    def start(self, pieces: list[Piece]) -> None:
        """Return once the sources may change. Whatever else the buffer held may be lost."""
        pinned = self._pin(pieces)
        if not pinned.is_pinned:
            return self.copy_now(pieces)
        pinned.writes.clear()
        taken = []
        for gpu, own in _by_gpu(pieces).items():
            lane = self._lanes[gpu] = self._lanes.get(gpu) or _Lane(gpu)
            # No event can order us after every stream that the program may have used.
            torch.cuda.synchronize(gpu)
            # The stage is made outside inference mode, or a later save could not write to it.
            with torch.cuda.stream(lane.stream), torch.inference_mode(False):
                try:
                    taken.append(lane.start(own, torch.from_numpy(self._buffer)))
                finally:
                    pinned.writes.append((gpu, lane.stream.record_event(torch.cuda.Event(blocking=True))))
        for event in taken:
            event.synchronize()

    def _pin(self, pieces: list[Piece]) -> Pinned:
        end = max(piece.end for piece in pieces)
        if self._pinned is None or self._pinned.size < end:
            self._pinned = None  # unpinned first, since no page can be pinned twice
            self._pinned = Pinned(self._buffer[: end + -end % _PINNED_UNIT], pieces[0].source.get_device())
        return self._pinned

    def wait(self) -> None:
        if pinned := self._pinned:
            pinned.wait()

    def close(self) -> None:
        self._pinned = None


class _Lane:
    """One GPU's stream and stage."""

    def __init__(self, gpu: int) -> None:
        self.stream = cuda.private_stream(gpu, "snapshots")
        self._gpu = gpu
        self._route: Route | None = None
        self._cached = self._frees = 0

    def start(self, pieces: list[Piece], host: Any) -> Any:
        """Return an event that fires when the sources have been read."""
        size = self._spare_bytes(sum(piece.end - piece.start for piece in pieces) + 32 * ALIGNMENT)
        try:
            route = self._route_with_stage(pieces, host, size)
        except torch.cuda.OutOfMemoryError:  # the program has limited its share of the GPU
            route = self._route_with_stage(pieces, host, 0)
        try:
            route.take(pieces)
            taken = self.stream.record_event()
            route.send()
        finally:
            # The stage goes back to torch's cache while still in use. That keeps it for this stream alone,
            # and if the program runs short, torch waits for the stream and hands the memory over.
            route.stage.untyped_storage().resize_(0)
        self._cached = max(self._cached, len(route.stage))
        return taken

    def _spare_bytes(self, wanted: int) -> int:
        """Up to `wanted`, and no more than half of what is free."""
        # The last stage is still in torch's cache unless that has given memory back since.
        frees = torch.cuda.memory_stats_as_nested_dict(self._gpu)["num_device_free"]
        self._cached, self._frees = self._cached if frees == self._frees else 0, frees
        # A new one would be cached beside it, and so pays only if it is much larger.
        larger: int = min(wanted, torch.cuda.mem_get_info(self._gpu)[0] // 2)
        return larger if larger > 1.25 * self._cached else min(wanted, self._cached)

    def _route_with_stage(self, pieces: list[Piece], host: Any, size: int) -> Route:
        if self._route and len(self._route.stage) == size and self._route.serves(pieces):
            self._route.stage.untyped_storage().resize_(size)
        else:
            self._route = Route(pieces, torch.empty(size, dtype=torch.uint8, device=self._gpu), host)
        return self._route


def _by_gpu(pieces: list[Piece]) -> dict[int, list[Piece]]:
    by_gpu: dict[int, list[Piece]] = {}
    for piece in pieces:
        by_gpu.setdefault(piece.source.get_device(), []).append(piece)
    return by_gpu
