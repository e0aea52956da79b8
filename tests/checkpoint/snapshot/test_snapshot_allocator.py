import collections
import os
import sys
import types
import weakref

import numpy as np
import pytest
from checkpoint_support import exact

from stepkeeper import ScopedAllocatorOptions
from stepkeeper.checkpoint import Checkpointer
from stepkeeper.checkpoint._snapshot._result_copy import ResultCopier


def options(jobs):
    return None if jobs is None else ScopedAllocatorOptions(enable_op=jobs)


def saved_buffer(checkpointer, step, state):
    """Save, and return a weak reference to the one buffer that held the snapshot."""
    snapshot = checkpointer._manager.snapshot(step, state, None)
    (buffer,) = {id(each.memory.base): each.memory.base for each in snapshot.regions.values()}.values()
    checkpointer._manager.write(snapshot, checkpointer._note_end)
    del snapshot
    checkpointer.wait()
    return weakref.ref(buffer)


@pytest.mark.parametrize("jobs", [None, [], ["checkpoint", "evaluate"]])
def test_snapshots_share_one_buffer_until_close(jobs, tmp_path):
    with Checkpointer(tmp_path, allocator=options(jobs)) as checkpointer:
        buffers = [
            saved_buffer(checkpointer, step, {"log": np.ones(step + 1), "w": np.ones(9999)})
            for step in range(4)
        ]
        assert all(each() is buffers[0]() is not None for each in buffers)
    assert buffers[0]() is None


def test_a_list_without_checkpoint_frees_each_snapshot_after_its_write(tmp_path):
    with Checkpointer(tmp_path, allocator=options(["evaluate"])) as checkpointer:
        assert saved_buffer(checkpointer, 1, {"a": np.ones(99), "b": np.ones(9)})() is None


def test_a_state_that_grows_shrinks_and_changes_type_is_saved_rightly_in_the_reused_buffer(tmp_path):
    with Checkpointer(tmp_path) as checkpointer:
        for step, (size, dtype) in enumerate([(9, "i1"), (99_999, "f8"), (5, "f8"), (5, "i8"), (0, "i1")]):
            saved = {"changing": np.arange(size).astype(dtype), "steady": np.full(70, step)}
            checkpointer.save(step, saved)
            state = dict.fromkeys(saved)
            checkpointer.restore(state)
            assert exact(state) == exact(saved)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can withhold pages from a child")
def test_a_forked_worker_does_not_keep_the_snapshot_alive(run_program):
    result = run_program("""
        import os, numpy as np
        from stepkeeper.checkpoint import Checkpointer
        with Checkpointer("run") as checkpointer:
            checkpointer.save(1, {"w": np.ones(100_000, np.uint8)})
            checkpointer.wait()
            if os.fork():
                os.wait()
            print(checkpointer._manager._slots._current.arena._buffer.sum())
    """)
    assert result.stdout.split() == ["0", "100000"], result.stderr


def test_a_jobs_result_is_a_deep_copy_of_the_same_types():
    def result():
        weights = np.arange(6.0).reshape(2, 3)
        return {
            "w": weights,
            "more": (weights, weights.T, np.ones(0), np.float32(2), np.array(["text"]), [1]),
            "recent": collections.deque([np.ones(2)]),
            "record": types.SimpleNamespace(b=np.ones(1, np.int8)),
        }

    live = result()
    copied, nbytes = ResultCopier("evaluate", None)(live)
    for array in (live["w"], live["more"][4], live["recent"][0], live["record"].b):
        array[...] = 9
    live["more"][5].clear()
    assert exact(copied) == exact(result())
    assert copied["more"][0] is copied["w"]
    assert nbytes == 48 + 48 + 16 + 1


@pytest.mark.parametrize("value", [None, 1.5, {"empty": np.ones(0)}, os.getcwd])
def test_a_result_without_data_takes_no_bytes(value):
    copied, nbytes = ResultCopier("evaluate", None)(value)
    assert (exact(copied), nbytes) == (exact(value), 0)


@pytest.mark.parametrize(("jobs", "name"), [(None, "fresh"), (["other"], "fresh"), (["evaluate"], "scoped")])
def test_only_a_listed_job_reuses_its_buffer(jobs, name):
    copier = ResultCopier("evaluate", options(jobs))
    (first, _), (second, _) = copier(np.zeros(9)), copier(np.ones(9))
    assert copier.allocator_name == name
    assert np.shares_memory(first, second) == (name == "scoped")
    assert second.sum() == 9
