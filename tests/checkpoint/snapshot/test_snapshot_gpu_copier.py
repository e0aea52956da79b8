"""What the arena hands to an adapter's GPU copier, shown with a stand-in that needs no GPU."""

import numpy as np
import pytest
from checkpoint_support import exact

from stepkeeper import Checkpointer, ScopedAllocatorOptions
from stepkeeper._frameworks import adapter


@pytest.fixture
def calls(monkeypatch):
    """Arrays of float32 count as being on a GPU. Their bytes arrive only in `wait`."""
    calls = []

    class Copier:
        def __init__(self, buffer):
            calls.append("made")
            self.buffer, self.on_their_way = buffer, []

        @staticmethod
        def takes(source):
            return source.dtype == np.float32

        @staticmethod
        def copy_now(pieces):
            calls.append(f"copied {len(pieces)}")
            for piece in pieces:
                piece.target[...] = piece.source

        def start(self, pieces):
            calls.append(f"started {len(pieces)}")
            self.on_their_way = [(piece.start, piece.end, piece.source.tobytes()) for piece in pieces]

        def wait(self):
            for start, end, data in self.on_their_way:
                self.buffer[start:end] = np.frombuffer(data, np.uint8)

        def close(self):
            calls.append("closed")

    monkeypatch.setattr(adapter("numpy"), "gpu_copier", lambda: Copier)
    return calls


def mixed_state(step):
    model = {"w": np.full(5, step, np.float32), "count": np.full(3, step), "none": np.zeros(0, np.float32)}
    return {"model": model, "moments": np.full(70_000, -step, np.float32)}


@pytest.mark.parametrize(
    ("allocator", "expected"),
    [
        (None, ["made", "started 2", "started 2", "closed"]),
        (ScopedAllocatorOptions(enable_op=["another job"]), ["copied 2", "copied 2"]),
    ],
)
def test_arrays_on_a_gpu_and_on_the_host_land_in_their_places(tmp_path, calls, allocator, expected):
    with Checkpointer(tmp_path, allocator=allocator) as checkpointer:
        for step in (1, 2):
            checkpointer.save(step, mixed_state(step))
    assert calls == expected
    for step in (1, 2):
        Checkpointer(tmp_path).restore(state := mixed_state(0), step)
        assert exact(state) == exact(mixed_state(step))
