import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepkeeper._loop import Reliability, SnapshotInterval


@pytest.fixture(scope="module")
def timeless():
    """In place of the one that all other tests have."""


def interval_after(*costs, earlier=None, attempt_secs=0):
    interval = SnapshotInterval(earlier or Reliability(), None, nbytes=0)
    for cost in (costs[0], *costs):
        interval.note_cost(cost)
    return interval.secs(attempt_secs)


def test_it_is_youngs_for_a_crash_an_hour_until_the_history_says_otherwise():
    assert interval_after(0.02) == pytest.approx(12)
    assert interval_after(0.02, earlier=Reliability(crashes=4, training_secs=400)) == pytest.approx(2)
    assert interval_after(0.02, earlier=Reliability(4, 400), attempt_secs=1200) == pytest.approx(4)
    assert interval_after(0.02, attempt_secs=4 * 3600) == pytest.approx(24)


def test_a_first_copy_into_fresh_memory_is_not_taken_for_the_usual_cost():
    interval = SnapshotInterval(Reliability(), None, nbytes=60 * 10**6)
    for cost in (0.2, 0.02):
        interval.note_cost(cost)
        assert interval.secs(0) == pytest.approx(12)


def test_the_first_of_an_attempt_goes_by_the_last_attempts_cost_or_else_by_the_size():
    assert SnapshotInterval(Reliability(), 0.02, nbytes=10**12).secs(0) == pytest.approx(12)
    assert SnapshotInterval(Reliability(), None, nbytes=60 * 10**6).secs(0) == pytest.approx(12)


@given(st.lists(st.floats(0, 100), min_size=1), st.integers(0, 100), st.floats(0, 1e7))
def test_snapshots_never_take_over_two_percent(costs, crashes, training_secs):
    secs = interval_after(*costs, earlier=Reliability(crashes, training_secs))
    assert secs > 0
    assert costs[-1] <= 0.02 * secs * (1 + 1e-9)
