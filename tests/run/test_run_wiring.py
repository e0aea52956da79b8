"""The parts of a run form no cycle, so a state of many gigabytes is freed without the garbage collector."""

import gc
import weakref

import numpy as np
import pytest

from stepkeeper import Run


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def to_the_end(run):
    for _ in run.epochs(run.epoch + 2):
        for batch in run.batches([1.0, 2.0]):
            run.log(loss=batch)


def by_break(run):
    for _ in run.steps():
        break


def with_a_loop_that_outlives_the_run(run):
    loop = run.steps()
    next(loop)
    return loop


@pytest.mark.parametrize("train", [to_the_end, by_break, with_a_loop_that_outlives_the_run])
def test_the_state_is_freed_as_soon_as_the_program_lets_go(tmp_path, no_collector, train):
    for _ in ("fresh", "resumed"):
        weights = np.zeros(3)
        reference = weakref.ref(weights)
        options = {"save_every_steps": 1, "keep_best": ("loss", "min"), "step_timeout_secs": 600}
        with Run(tmp_path, {"w": weights}, **options) as run:
            run.every(lambda step: step, steps=1, then=lambda step: None)
            run.end_step()
            _kept = train(run)
        del run, weights
        assert reference() is None
