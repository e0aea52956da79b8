"""The scoped allocator: one contiguous buffer that a job's arrays are copied into."""

import contextlib
import mmap
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepkeeper._frameworks import DTYPES, Adapter, Bytes, GpuCopier, Leaf, Piece, aligned_bytes, nbytes_of
from stepkeeper.checkpoint._state import Entry
from stepkeeper.stats import ScopedAllocatorOptions

DEFAULT_JOBS = ("checkpoint",)

# Each name starts on a multiple of this, so that one growing a little seldom moves the others.
_NAME_ALIGNMENT = 1 << 16

_MADV_WIPEONFORK = 18  # Linux's, which the mmap module does not name


def _shared_bytes(size: int) -> Bytes:
    return aligned_bytes(size, mmap.PAGESIZE)


def unshared_bytes(size: int) -> Bytes:
    """Fresh pages that a forked child sees as zeros.

    Otherwise each DataLoader worker would keep the old snapshot alive, and the next save would
    fault on every page.
    """
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        for advice in (_MADV_WIPEONFORK, mmap.MADV_HUGEPAGE):
            with contextlib.suppress(OSError):  # only advice, which a kernel may lack
                pages.madvise(advice)
    return np.frombuffer(pages, np.uint8)


def check_allocator(options: object) -> None:
    if options is not None and not hasattr(options, "enable_op"):
        raise TypeError(f"allocator must be a ScopedAllocatorOptions; got {options!r}")


class Layout:
    """Where the arrays of one name lie: as in a safetensors file, the widest elements first, with no gaps."""

    def __init__(self, leaves: list[Leaf]) -> None:
        self.leaves = leaves
        self.order = sorted(range(len(leaves)), key=lambda at: -DTYPES[leaves[at].dtype].carrier.itemsize)
        self.spans = [(0, 0)] * len(leaves)
        self.nbytes = 0
        for at in self.order:
            start = self.nbytes
            self.nbytes += nbytes_of(leaves[at].dtype, leaves[at].shape)
            self.spans[at] = start, self.nbytes
        self.by_adapter: dict[Adapter, list[int]] = {}
        for at, leaf in enumerate(leaves):
            self.by_adapter.setdefault(leaf.adapter, []).append(at)

    def view(self, memory: Bytes, at: int) -> NDArray[Any]:
        leaf = self.leaves[at]
        return np.ndarray(leaf.shape, DTYPES[leaf.dtype].carrier, memory[slice(*self.spans[at])])


class Region(NamedTuple):
    """The copied arrays of one name."""

    layout: Layout
    memory: Bytes
    start: int
    targets: dict[Adapter, list[Any]]


class Snapshot(NamedTuple):
    """A copy of the state at one step, which training can no longer change."""

    step: int
    metrics: dict[str, float] | None  # None keeps those of a checkpoint that it replaces
    trees: dict[str, Any]
    regions: dict[str, Region]
    wait_for_gpus: Callable[[], None] = lambda: None  # until then the regions may lack a GPU's arrays
    # Called on the writer's thread, to make durable whatever must be so before the checkpoint counts.
    before_commit: Callable[[], object] = lambda: None
    # The same, before another process may write it: what belongs with it must outlive this one.
    before_sharing: Callable[[], object] = lambda: None
    is_rescued: bool = False  # if it is written, that is because of a crash

    @property
    def nbytes(self) -> int:
        return sum(region.layout.nbytes for region in self.regions.values())


class Arena:
    """If `options` names `job`, the buffer is allocated once and reused; otherwise each copy gets its own."""

    def __init__(
        self, job: str, options: ScopedAllocatorOptions | None, allocate: Callable[[int], Bytes] | None = None
    ) -> None:
        check_allocator(options)
        self.reuses = job in ((options and options.enable_op) or DEFAULT_JOBS)
        self.allocator_name = "scoped" if self.reuses else "fresh"
        # Only the checkpoint's copy is never seen by the user's code, which might fork and read it.
        self._allocate = allocate or (unshared_bytes if job == "checkpoint" else _shared_bytes)
        self._downloader: GpuCopier | None = None
        self.release()

    @property
    def capacity(self) -> int:
        return len(self._buffer)

    def reserve(self, nbytes: int) -> None:
        """Allocate the buffer for a first copy of about `nbytes`, and fault its pages in."""
        if not self.capacity:
            self._grow_to(nbytes)
            self._buffer[: nbytes : mmap.PAGESIZE].fill(0)

    def start_copy(
        self, entries: Mapping[str, Entry], before_overwrite: Callable[[int], None] = lambda more_bytes: None
    ) -> dict[str, Region]:
        """Copy every array; a name with none gets no region. The last copy's regions are overwritten.

        What comes from a GPU is in its region only after `wait`. `before_overwrite` is told by how many
        bytes the buffer is about to grow; if it raises, nothing has changed.
        """
        self.wait()
        regions = self._lay_out(entries, before_overwrite)
        on_host, on_gpus = _copies(entries, regions)
        for copier, pieces in on_gpus.items():
            self._download(copier, pieces)
        for adapter, sources, targets in on_host:
            adapter.copy(sources, targets)
        if not self.reuses:
            self.release()
        return regions

    def wait(self) -> None:
        """Block until the last copy is whole. Any thread may call this."""
        if downloader := self._downloader:
            downloader.wait()

    def release(self) -> None:
        if self._downloader:
            self._downloader.close()
        self._downloader = None
        self._buffer: Bytes = np.empty(0, np.uint8)
        self._regions: dict[str, Region] = {}

    def _download(self, copier: type[GpuCopier], pieces: list[Piece]) -> None:
        if self.reuses:
            self._downloader = self._downloader or copier(self._buffer)
            self._downloader.start(pieces)
        else:
            copier.copy_now(pieces)

    def _grow_to(self, nbytes: int) -> None:
        self.release()  # the old buffer goes first, so that there are never two
        # Room to grow costs nothing until it is written to.
        size = nbytes + (nbytes // 16 + _NAME_ALIGNMENT if self.reuses else 0)
        self._buffer = self._allocate(size + -size % mmap.PAGESIZE)

    def _lay_out(
        self, entries: Mapping[str, Entry], before_overwrite: Callable[[int], None]
    ) -> dict[str, Region]:
        placed: dict[str, tuple[Layout, int]] = {}
        end = 0
        for name, entry in entries.items():
            if not entry.leaves:
                continue
            known = name in self._regions and self._regions[name].layout.leaves == entry.leaves
            layout = self._regions[name].layout if known else Layout(entry.leaves)
            start = end + -end % (_NAME_ALIGNMENT if end > _NAME_ALIGNMENT else 64)
            placed[name], end = (layout, start), start + layout.nbytes
        before_overwrite(max(end - self.capacity, 0))
        if end > self.capacity:
            self._grow_to(end)
        self._regions = {name: self._region(name, *place) for name, place in placed.items()}
        return self._regions

    def _region(self, name: str, layout: Layout, start: int) -> Region:
        last = self._regions.get(name)
        if last and last.layout is layout and last.start == start:
            return last
        memory = self._buffer[start : start + layout.nbytes]
        targets = {
            adapter: [adapter.target(layout.view(memory, at), layout.leaves[at].dtype) for at in indices]
            for adapter, indices in layout.by_adapter.items()
        }
        return Region(layout, memory, start, targets)


def _copies(
    entries: Mapping[str, Entry], regions: dict[str, Region]
) -> tuple[list[tuple[Adapter, list[Any], list[Any]]], dict[type[GpuCopier], list[Piece]]]:
    """The arguments for each adapter's `copy`, and the arrays that go to its GPU copier instead."""
    on_host, on_gpus = [], defaultdict(list)
    for name, region in regions.items():
        for adapter, indices in region.layout.by_adapter.items():
            sources, targets = [entries[name].sources[at] for at in indices], region.targets[adapter]
            if copier := adapter.gpu_copier():
                staying = [n for n, source in enumerate(sources) if not copier.takes(source)]
                for at, source, target in zip(indices, sources, targets, strict=True):
                    start, end = (region.start + offset for offset in region.layout.spans[at])
                    if copier.takes(source) and end > start:
                        on_gpus[copier].append(Piece(start, end, source, target))
                sources, targets = [sources[n] for n in staying], [targets[n] for n in staying]
            if sources:
                on_host.append((adapter, sources, targets))
    return on_host, on_gpus
