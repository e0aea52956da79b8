"""Where a writer's snapshots lie, and which of them are whole and not yet in a checkpoint."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from stepkeeper._base import describe, in_forked_child, log
from stepkeeper._frameworks import Bytes
from stepkeeper.checkpoint._state import Entry
from stepkeeper.stats import ScopedAllocatorOptions

from ._arena import Arena, Region, Snapshot, unshared_bytes
from ._shared import SharedMemory
from ._spare import spare_bytes

# A snapshot that nobody asked for needs this many times its memory to be spare, and a second copy more.
_ROOM_FACTOR, _PLENTY_FACTOR = 2, 4
# Faulting in more than this takes long enough to be left to the background.
_LARGE_BYTES = 16 << 20


class BufferNotReadyError(Exception):
    """A snapshot that can wait should, until `prepare` has been called with `nbytes`."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes


class Kept(NamedTuple):
    """A whole snapshot that a rescue can write."""

    snapshot: Snapshot
    share: Any  # what the ranks have agreed about it


class _Slot:
    def __init__(self, options: ScopedAllocatorOptions | None, shared: SharedMemory | None) -> None:
        self.arena = Arena("checkpoint", options, self._allocate if shared else None)
        self.shared = shared
        self.kept: Kept | None = None

    def _allocate(self, size: int) -> Bytes:
        try:
            if self.shared:
                return self.shared.allocate(size)
        except OSError as error:  # `ulimit -f` applies to it, for one
            log.warning(
                "the launcher cannot hold this snapshot, so a kill would lose it", error=describe(error)
            )
            self.shared = None
        return unshared_bytes(size)

    def drop(self) -> None:
        self.kept = None
        if self.shared:
            self.shared.unseal()

    def release(self) -> None:
        self.kept = None
        self.arena.release()
        if self.shared:
            self.shared.empty()


class Slots:
    """One slot, or two in `shared` memory, so that a kill during a copy leaves the snapshot before it.

    The training thread copies, and the writer's thread keeps and drops.
    """

    def __init__(
        self, options: ScopedAllocatorOptions | None, keeps: bool = False, shared: Sequence[SharedMemory] = ()
    ) -> None:
        """Only slots that `keeps` have anything to rescue."""
        self._options = options
        self._current, self._other = _Slot(options, None), None
        self.allocator_name = self._current.arena.allocator_name
        self.keeps = keeps and self._current.arena.reuses
        if self.keeps and shared:
            self._current, self._other = (_Slot(options, each) for each in shared)
        self.in_use = threading.RLock()  # held by a rescue, so that nothing overwrites what it reads
        in_forked_child.subscribe(self._leave_to_parent)

    @property
    def is_shared(self) -> bool:
        return self._current.shared is not None

    def start_copy(self, entries: Mapping[str, Entry], is_optional: bool) -> dict[str, Region]:
        """As `Arena.start_copy`. One that `is_optional` raises MemoryError rather than take too much,
        and BufferNotReadyError rather than fault a large buffer in.
        """
        slot = self._current
        if slot.kept and self._other and self._other.arena.capacity:
            slot = self._other

        def before_overwrite(more_bytes: int) -> None:
            if is_optional and more_bytes and more_bytes * _ROOM_FACTOR > (spare := spare_bytes()):
                need = f"a copy of the state needs {more_bytes / 1e6:,.0f} MB more"
                raise MemoryError(f"{need}, of only {spare / 1e6:,.0f} MB to spare")
            if is_optional and more_bytes > _LARGE_BYTES and not slot.arena.capacity:
                raise BufferNotReadyError(more_bytes)
            with self.in_use:
                slot.drop()
                if slot is self._other:
                    self._current, self._other = slot, self._current

        return slot.arena.start_copy(entries, before_overwrite)

    def wait(self) -> None:
        """Block until the last copy is whole."""
        self._current.arena.wait()

    def keep(self, snapshot: Snapshot, share: Any) -> None:
        """The last copy is whole."""
        slot = self._current
        if not self.keeps or slot.kept:
            return
        # A GPU that fails later must not fail the rescue.
        slot.kept = Kept(snapshot._replace(wait_for_gpus=lambda: None, is_rescued=True), share)
        if slot.shared:
            slot.shared.seal(snapshot, share)

    def kept(self) -> list[Kept]:
        """The newest first. Hold `in_use` while they are read."""
        return [slot.kept for slot in self._both() if slot.kept]

    def drop_older(self) -> None:
        if self._other:
            self._other.drop()

    def drop_all(self) -> None:
        for slot in reversed(self._both()):
            slot.drop()

    def prepare(self, nbytes: int) -> None:
        """Have the pages for the first copy ready, since faulting them in costs several copies."""
        if nbytes * _ROOM_FACTOR <= spare_bytes():
            self._current.arena.reserve(nbytes)

    def fit_to_memory(self, nbytes: int) -> None:
        """After `drop_older`: set the second slot up if there is plenty to spare, or free it if little."""
        if not (other := self._other):
            return
        spare = spare_bytes()
        if not other.arena.capacity and spare >= nbytes * _PLENTY_FACTOR:
            other.arena.reserve(nbytes)
        elif other.arena.capacity and spare < nbytes:
            with self.in_use:
                other.release()

    def release(self) -> None:
        with self.in_use:
            for slot in self._both():
                slot.release()

    def _both(self) -> list[_Slot]:
        return [self._current, self._other] if self._other else [self._current]

    def _leave_to_parent(self) -> None:
        """The child sees private snapshots as zeros, and must not write to shared ones."""
        self.keeps, self.in_use = False, threading.RLock()
        for slot in self._both():
            slot.kept = slot.shared = None
        if self._other:
            self._parents = self._both()  # freeing them would call into a GPU's driver
            self._current, self._other = _Slot(self._options, None), None
