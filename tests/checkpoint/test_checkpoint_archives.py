"""Beside thousands of checkpoints, a commit looks at only those that bear on it."""

import math
import os
import shutil
from unittest import mock

import numpy as np
from checkpoint_support import read_manifest
from hypothesis import given, settings
from hypothesis import strategies as st
from memory_support import folder_in_memory

from stepkeeper import Checkpointer
from stepkeeper.checkpoint import _catalog

options = st.fixed_dictionaries(
    {
        "keep": st.sampled_from([1, 3, None]),
        "keep_best": st.sampled_from([None, ("loss", "min"), ("loss", "max")]),
        "keep_every": st.sampled_from([None, 2, 5]),
    }
)
# How far the step goes on, the loss, whether the weights are sound, and whether the user deletes the best.
saves = st.tuples(
    st.sampled_from([1, 1, 1, 0]),
    st.integers(0, 9),
    st.integers(0, 7).map(bool),
    st.sampled_from([0] * 9 + [1]),
)


def history(attempts, skipped):
    found, step = [], 0
    with folder_in_memory() as folder, mock.patch.object(_catalog, "_listings_to_skip", return_value=skipped):
        for arguments, planned in attempts:
            with Checkpointer(folder, **arguments) as checkpointer:
                for stride, loss, is_sound, deletes in planned:
                    step += stride
                    checkpointer.save(step, {"w": np.full(2, 1.0 if is_sound else math.nan)}, {"loss": loss})
                    steps, best = checkpointer.steps(), checkpointer._manager.best
                    newest = read_manifest(folder / f"step-{steps[-1]}")
                    found.append((steps, best, newest["kept"], newest["diverged"]))
                    if deletes and best.step is not None:
                        shutil.rmtree(folder / f"step-{best.step}", ignore_errors=True)
    return found


@settings(max_examples=25)
@given(st.lists(st.tuples(options, st.lists(saves, min_size=6, max_size=12)), min_size=1, max_size=3))
def test_the_same_checkpoints_are_kept_as_if_each_commit_had_listed_them_all(attempts):
    assert history(attempts, 1000) == history(attempts, 0)


def test_a_large_archive_is_seldom_listed():
    with folder_in_memory() as folder, Checkpointer(folder, keep=None) as checkpointer:
        for step in range(200):
            if step == 150:
                listdir = (listing := mock.patch("os.listdir", wraps=os.listdir)).start()
            checkpointer.save(step, {"step": step})
        checkpointer.wait()
        listing.stop()
        assert 0 < listdir.mock_calls.count(mock.call(folder)) < 10
        assert checkpointer.steps() == list(range(200))
