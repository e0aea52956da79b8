"""Whole runs with checkpoints, one thread per rank on the simulated store."""

import random
import threading
import time

import pytest
from ranks_simulation import joined, simulate

from stepkeeper import Checkpointer, Preempted, Run, StopReason, _run
from stepkeeper.looper import _boundary

DISTURBANCES = [
    lambda run: run.coord._stop.request(StopReason.for_signal(15)),
    lambda run: run.coord._stop.request(StopReason("time_limit")),
    lambda run: run.coord.request_stop(OSError("in the background")),
    Run.request_stop,
    Run.save,
]


@pytest.fixture(autouse=True)
def simulated_team(monkeypatch):
    monkeypatch.setattr(_run, "current_team", lambda: joined.team)


def attempt(directory, seed, disturbances):
    """Three ranks with collectives everywhere. Each disturbance strikes one rank, at any work."""
    plan, collective = random.Random(seed), threading.Barrier(3, timeout=60)
    strikes = {
        (plan.randrange(3), plan.randrange(12)): plan.choice(DISTURBANCES) for _ in range(disturbances)
    }

    def program(rank, rng):
        def work(*what):
            collective.wait()
            trail.append((rank, *what))
            strikes.get((rank, len(trail) - resumed_at), id)(run)
            time.sleep(rng.random() / 300)

        trail = []
        with Run(directory, {"trail": trail}, save_every_secs=0.03, keep_best=("score", "max")) as run:
            resumed_at = len(trail)
            run.every(lambda step: (work("steps", step), run.log(score=step % 7)), steps=2)
            run.every(lambda step: work("epochs", step), epochs=1)
            run.every(lambda step: collective.wait(), seconds=0.01, then=lambda _: time.sleep(0.02))
            for epoch in run.epochs(2):
                for batch in run.batches(range(4)):
                    work(epoch, batch)
                work("below", epoch)
        return trail

    return simulate(3, program, seed, 0.0005, whole_runs=True)


@pytest.mark.parametrize("slow_ns", [0, 10**9])
def test_any_mix_of_stops_ends_on_the_unbroken_result(tmp_path, monkeypatch, slow_ns):
    monkeypatch.setattr(_boundary, "SLOW_NS", slow_ns)
    whole = attempt(tmp_path / "whole", 0, 0)
    assert [len(trail) for trail in whole] == [16] * 3
    for seed in range(3):
        for part in range(2):
            for result in attempt(tmp_path / str(seed), 10 * seed + part + slow_ns, 2):
                assert isinstance(result, list | Preempted) or "in the background" in str(result)
        assert attempt(tmp_path / str(seed), seed, 0) == whole


def test_a_best_value_logged_in_a_step_keeps_that_very_step(tmp_path):
    def program(rank, rng):
        with Run(tmp_path, keep=1, keep_best=("loss", "min")) as run:
            for step in run.steps(20):
                run.log(loss=abs(step - 9) + rank)

    assert simulate(2, program, whole_runs=True) == [None] * 2
    assert Checkpointer(tmp_path / "checkpoints").steps() == [10, 20]


def test_waiting_for_another_ranks_job_is_no_stall(monkeypatch):
    stalls = []
    monkeypatch.setattr("stepkeeper._attempt.Attempt.abort", lambda *args: stalls.append(args))

    def program(rank, rng):
        def validate(step):
            for _ in range(60):
                with run.span("validate"):
                    time.sleep(0.05)

        with Run(step_timeout_secs=2) as run:
            run.every(validate, steps=1, rank=0)
            list(run.steps(1))

    assert (simulate(2, program, whole_runs=True), stalls) == ([None] * 2, [])
