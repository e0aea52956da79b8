"""Memory for one snapshot that outlives its process, as long as another holds the descriptors."""

import mmap
import os
import pickle
import weakref
from typing import Any, Self

import numpy as np
import xxhash

from stepkeeper._base import anonymous_file
from stepkeeper._frameworks import Adapter, Bytes

from ._arena import Layout, Region, Snapshot

_CHECKSUM_BYTES = 16
# It stands in for each array's adapter, so that the holder imports no framework.
_NO_ADAPTER = Adapter()


class SharedMemory:
    """Two anonymous files. The arrays count only while the label, which is written last, is whole."""

    def __init__(self, arrays: int, label: int) -> None:
        """It takes the descriptors over, and closes them when nothing can use them any more."""
        self.descriptors = self._arrays, self._label = arrays, label
        for descriptor in self.descriptors:
            weakref.finalize(self, os.close, descriptor).atexit = False

    @classmethod
    def create(cls) -> Self:
        return cls(anonymous_file("stepkeeper-snapshot"), anonymous_file("stepkeeper-label"))

    def allocate(self, size: int) -> Bytes:
        os.ftruncate(self._arrays, max(size, os.fstat(self._arrays).st_size))
        return self._mapped(size)

    def seal(self, snapshot: Snapshot, note: Any) -> None:
        """Vouch for `snapshot`, which lies here whole. `read` returns it with the `note`."""
        places = {
            name: (region.start, [leaf._replace(adapter=_NO_ADAPTER) for leaf in region.layout.leaves])
            for name, region in snapshot.regions.items()
        }
        content = pickle.dumps((snapshot.step, snapshot.metrics, snapshot.trees, places, note))
        with open(self._label, "r+b", closefd=False) as label:
            label.seek(0)
            label.write(xxhash.xxh3_128_digest(content) + content)

    def unseal(self) -> None:
        os.ftruncate(self._label, 0)

    def read(self) -> tuple[Snapshot, Any] | None:
        """What was sealed, unless it was unsealed since, or the sealing was cut short."""
        with open(self._label, "rb", closefd=False) as label:
            label.seek(0)
            checksum, content = label.read(_CHECKSUM_BYTES), label.read()
        if checksum != xxhash.xxh3_128_digest(content):
            return None
        step, metrics, trees, places, note = pickle.loads(content)
        buffer, regions = self._mapped(os.fstat(self._arrays).st_size), {}
        for name, (start, leaves) in places.items():
            layout = Layout(leaves)
            regions[name] = Region(layout, buffer[start : start + layout.nbytes], start, {})
        return Snapshot(step, metrics, trees, regions, is_rescued=True), note

    def empty(self) -> None:
        """Free the memory, whoever else has it mapped. Nothing may touch it any more."""
        self.unseal()
        os.ftruncate(self._arrays, 0)

    def _mapped(self, size: int) -> Bytes:
        if not size:
            return np.empty(0, np.uint8)
        return np.frombuffer(mmap.mmap(self._arrays, size, trackfd=False), np.uint8)
