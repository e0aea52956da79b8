"""The memory of snapshots that may be rescued."""

import os
import sys

import numpy as np
import pytest

from stepkeeper.checkpoint import SharedMemory, Slots, Snapshot, encode
from stepkeeper.checkpoint._snapshot import _slots
from stepkeeper.checkpoint._snapshot._spare import spare_bytes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs memfd")

NBYTES = 800_000


@pytest.fixture
def memories():
    return [SharedMemory.create(), SharedMemory.create()]


def copy(slots, step):
    entries = encode({"x": np.full(NBYTES // 8, step)})
    return Snapshot(step, None, {}, slots.start_copy(entries, is_optional=True))


def keep(slots, step):
    slots.keep(copy(slots, step), "note")
    slots.drop_older()
    slots.fit_to_memory(NBYTES)


def seen_by_holder(memories):
    """Each sealed step, with the distinct values of its array."""
    copies = [SharedMemory(*map(os.dup, each.descriptors)) for each in memories]
    sealed = [snapshot for snapshot, _ in filter(None, (each.read() for each in copies))]
    return {each.step: set(each.regions["x"].memory.view(int).tolist()) for each in sealed}


def test_with_plenty_to_spare_a_copy_leaves_the_last_snapshot_whole(memories):
    slots = Slots(None, keeps=True, shared=memories)
    for step in (1, 2, 3):
        keep(slots, step)
        assert seen_by_holder(memories) == {step: {step}}
        copy(slots, -1)
        assert seen_by_holder(memories) == {step: {step}}


def test_with_little_to_spare_there_is_one_copy_which_never_counts_while_it_is_overwritten(
    memories, monkeypatch
):
    slots = Slots(None, keeps=True, shared=memories)
    keep(slots, 1)
    monkeypatch.setattr(_slots, "spare_bytes", lambda: NBYTES // 2)
    keep(slots, 2)
    assert sorted(os.fstat(each.descriptors[0]).st_blocks > 0 for each in memories) == [False, True]
    assert seen_by_holder(memories) == {2: {2}}
    copy(slots, 3)
    assert seen_by_holder(memories) == {}


def test_a_label_that_was_cut_short_anywhere_vouches_for_nothing(memories):
    keep(Slots(None, keeps=True, shared=memories), 1)
    label = memories[0].descriptors[1]
    for size in reversed(range(os.fstat(label).st_size)):
        os.ftruncate(label, size)
        assert memories[0].read() is None


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_leaves_its_parents_snapshots_alone(memories):
    keep(slots := Slots(None, keeps=True, shared=memories), 1)
    if (child := os.fork()) == 0:
        try:
            keep(slots, 2), keep(slots, 3), slots.release()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert seen_by_holder(memories) == {1: {1}}


def test_releasing_frees_the_memory_although_the_holder_has_it_open(memories):
    keep(slots := Slots(None, keeps=True, shared=memories), 1)
    slots.release()
    assert {os.fstat(each).st_blocks for memory in memories for each in memory.descriptors} == {0}


V1 = {
    "proc/self/cgroup": "5:cpu,cpuacct:/job\n4:memory:/job/task\n0::/\n",
    "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "9000\n",
    "sys/fs/cgroup/memory/job/memory.usage_in_bytes": "8000\n",
    "sys/fs/cgroup/memory/job/memory.stat": "total_inactive_file 1500\ntotal_active_file 500\n",
}
V2_IN_A_CONTAINER = {
    "proc/self/cgroup": "0::/\n",
    "sys/fs/cgroup/memory.max": "9000\n",
    "sys/fs/cgroup/memory.high": "max\n",
    "sys/fs/cgroup/memory.current": "8000\n",
    "sys/fs/cgroup/memory.stat": "file 7000\nshmem 5000\ninactive_file 1500\nactive_file 500\n",
}


@pytest.mark.parametrize("files", [V1, V2_IN_A_CONTAINER])
def test_a_cgroups_limit_counts_less_what_cannot_be_taken_back_and_is_shared_by_ranks(
    tmp_path, monkeypatch, files
):
    assert spare_bytes(tmp_path) > 10**6
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert spare_bytes(tmp_path) == 3000
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    assert spare_bytes(tmp_path) == 1000
