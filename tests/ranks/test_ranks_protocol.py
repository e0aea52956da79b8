import random
import threading
import time

import pytest
from ranks_simulation import Server, operations_for, simulate

from stepkeeper import Preempted, RankError, StopReason
from stepkeeper._loop import Request
from stepkeeper._loop._job import Period, UserJob


def stopped_by_a_few(size, seed, total=12, delay_secs=0.002):
    """Up to three ranks are signalled, each in some step up to the very last; most runs have a collective."""
    plan = random.Random(seed)
    signalled = {plan.randrange(size): plan.randrange(total) for _ in range(plan.randint(1, 3))}
    collective = threading.Barrier(size) if plan.random() < 0.7 else None

    def program(rank, rng):
        with pytest.raises(Preempted) as raised:  # noqa: PT012
            for step in rank.driver.steps(total):
                time.sleep(rng.random() * delay_secs)
                if signalled.get(rank.team.rank) == step:
                    rank.stop(StopReason.for_signal(rng.choice([1, 15])))
                if collective:
                    collective.wait()
        return rank.counters.step, raised.value.code

    results = simulate(size, program, seed, delay_secs)
    assert len(set(results)) == 1, results
    assert min(signalled.values()) < results[0][0] <= total


@pytest.mark.parametrize("size", [2, 3, 8])
def test_all_ranks_stop_on_one_step_for_one_reason(size):
    for seed in range(20):
        stopped_by_a_few(size, seed)


@pytest.mark.parametrize("size", [64, 1024])
def test_many_ranks_stop_on_one_step(size):
    stopped_by_a_few(size, seed=size, total=4)


def add_job(rank, name, work, **period):
    period = Period(period.get("steps"), period.get("seconds"), None)
    rank.boundary.add(UserJob(name, period, rank.context, work))


@pytest.mark.parametrize("seed", range(5))
def test_a_timed_job_runs_at_the_same_steps_everywhere_and_may_call_collectives(seed):
    collective = threading.Barrier(4)

    def program(rank, rng):
        fired = []
        add_job(rank, "evaluate", lambda step: (fired.append(step), collective.wait()), seconds=0.01)
        for _ in rank.driver.steps(None):
            time.sleep(rng.random() / 500)
            collective.wait()
            if len(fired) >= 5:
                rank.context.request(Request.FINISH)
        return tuple(fired)

    results = simulate(4, program, seed, 0.002)
    assert len(set(results)) == 1
    assert len(results[0]) >= 5


def test_an_ordinary_step_does_no_communication():
    # Each listener may ask for its next message, and rank 0 tidy up, just after the count begins.
    assert operations_for(4, steps=20_000, stop=False) <= 4 + 4


def test_the_traffic_of_a_stop_is_linear_in_the_ranks():
    per_rank = [operations_for(size, steps=-1, stop=True) / size for size in (8, 64)]
    assert per_rank[1] <= per_rank[0] * 1.2 < 50


def test_the_store_does_not_grow_with_the_number_of_agreements():
    def keys_left(meetings):
        server = Server()

        def program(rank, rng):
            fired = []
            add_job(rank, "job", fired.append, seconds=0.002)
            for _ in rank.driver.steps(None):
                if len(fired) >= meetings:
                    rank.context.request(Request.FINISH)

        simulate(3, program, server=server)
        return len(server.values)

    assert keys_left(40) <= keys_left(3) + 12


def test_keys_of_an_earlier_attempt_are_never_acted_on():
    server = Server()

    def fail(rank, rng):
        for _ in rank.driver.steps(None):
            rank.stop(StopReason.for_signal(15)) if rank.team.rank else 1 / 0

    assert [type(result) for result in simulate(3, fail, server=server)] == [
        ZeroDivisionError,
        RankError,
        RankError,
    ]
    for seed in range(5):
        results = simulate(3, lambda rank, rng: list(rank.driver.steps(3)), seed, 0.005, server)
        assert results == [[0, 1, 2]] * 3


def test_a_rank_that_raises_ends_the_others_with_its_name_and_error():
    def program(rank, rng):
        for step in rank.driver.steps(None):
            if (rank.team.rank, step) == (2, 3):
                raise ValueError("bad batch")

    results = simulate(4, program)
    assert [str(result) for result in results] == [
        "bad batch" if rank == 2 else "rank 2 failed: ValueError: bad batch" for rank in range(4)
    ]


def test_a_background_error_on_one_rank_stops_all_at_one_step():
    def program(rank, rng):
        with pytest.raises((OSError, RankError), match="disk") as raised:  # noqa: PT012
            for step in rank.driver.steps(None):
                if (rank.team.rank, step) == (1, 2):
                    rank.coord.request_stop(OSError("disk"))
                    rank.counters.alert()
        return rank.counters.step, str(raised.value)

    steps, messages = zip(*simulate(3, program), strict=True)
    assert len(set(steps)) == 1
    assert messages == ("rank 1 failed: OSError: disk", "disk", "rank 1 failed: OSError: disk")


@pytest.mark.parametrize("owns_loop", [False, True])
def test_ranks_whose_jobs_differ_get_an_error(owns_loop):
    def program(rank, rng):
        if rank.team.rank == 0:
            add_job(rank, "evaluate", print, steps=5)
        rank.driver.end_step() if owns_loop else list(rank.driver.steps(9))

    for result in simulate(2, program):
        assert isinstance(result, RankError)
        assert "jobs differ: rank 0 has [evaluate" in str(result)


def test_ranks_that_take_different_numbers_of_steps_get_an_error():
    for result in simulate(2, lambda rank, rng: list(rank.driver.steps(3 + rank.team.rank))):
        assert "out of step" in str(result)


def test_a_proposal_may_be_larger_than_the_store_takes_in_one_value():
    def program(rank, rng):
        text = "x" * ((4 << 20) - 2 + rank.team.rank * (5 << 20))
        return len(rank.team.agree("big", lambda: text, lambda each: each[::-1], scatter=True))

    assert simulate(2, program) == [(9 << 20) - 2, (4 << 20) - 2]
