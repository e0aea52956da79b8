"""The parts of a run form no cycle, so a state of many gigabytes is freed without the garbage collector."""

import gc
import json
import signal
import weakref

import numpy as np
import pytest

from stepkeeper import Preempted, Run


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


@pytest.mark.parametrize("ending", [KeyError, Preempted])
def test_an_error_that_is_kept_does_not_keep_the_state_or_the_jobs(tmp_path, no_collector, ending):
    weights, model = np.zeros(3), np.zeros(3)
    references = [weakref.ref(weights), weakref.ref(model)]

    def train():
        with run:
            run.every(jobs.pop(), steps=1, name="validate")
            for _ in run.steps():
                if ending is KeyError:
                    raise KeyError
                signal.raise_signal(signal.SIGTERM)

    run, jobs = Run(tmp_path, {"w": weights}), [model.__add__]
    with pytest.raises(ending) as kept:
        train()
    run.state = {}
    del weights, model
    assert kept.value.__traceback__
    assert [reference() for reference in references] == [None, None]


def test_a_short_run_stores_its_rate(tmp_path):
    with Run(tmp_path) as run:
        for _ in run.steps(20):
            pass
    assert json.loads((tmp_path / "stats/attempt-1/rank-0.json").read_text())["steps_per_sec"] > 0
