"""Copying tensors off GPUs so that training can neither tear the copy nor be held up by it for long.

They are first copied to spare memory on their own GPU, which is tens of times quicker than the bus. From
there they travel to the host beside the next steps.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch

from stepkeeper._frameworks._gpu_copying import Bytes, Piece
from stepkeeper.stats import cuda

from ._pinned import Pinned

ALIGNMENT = 256

# torch copies a list of tensors in one kernel only for these.
_FUSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64)

# The program's own copies to the host, such as `loss.item()`, wait for at most one packet.
_PACKET_BYTES = 32 << 20
# With many more, the queue of launches would fill and hold up the host.
_MAX_PACKETS = 256

_PINNED_UNIT = 2 << 20  # a huge page


def on_host(tensor: Any) -> Any:
    """A copy that takes no memory on the GPU, as gathering a tensor with strides there would."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    raw = tensor.new_empty(0).set_(tensor.untyped_storage(), tensor.storage_offset(), (span,))
    copy = raw.cpu().as_strided(tensor.shape, tensor.stride())
    copy = copy.conj() if tensor.is_conj() else copy
    return -copy if tensor.is_neg() else copy


def copy_to_host(targets: list[Any], sources: list[Any], non_blocking: bool = False) -> None:
    try:
        torch._foreach_copy_(targets, sources, non_blocking)
    except torch.OutOfMemoryError:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source if source.is_contiguous() else on_host(source), non_blocking)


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
        return len(targets) == len(self._targets) and all(
            map(operator.is_, targets, self._targets, strict=False)
        )

    def take(self, pieces: list[Piece]) -> None:
        """Queue the copies that read the sources."""
        if direct := [pieces[position] for position in self._direct]:
            copy_to_host(
                [each.target for each in direct], [each.source for each in direct], non_blocking=True
            )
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
            copy_to_host([piece.target for piece in own], [piece.source for piece in own])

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
            # Leaving a stream gives the current GPU a context, so that must be this one, which has one.
            # The stage is made outside inference mode, or a later save could not write to it.
            with torch.cuda.device(gpu), torch.cuda.stream(lane.stream), torch.inference_mode(False):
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
        try:
            frees = torch.cuda.memory_stats_as_nested_dict(self._gpu)["num_device_free"]
        except RuntimeError:
            return 0  # a pluggable allocator keeps no counts, and might hand out a stage that is still in use
        # The last stage is still in torch's cache unless that has given memory back since.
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
