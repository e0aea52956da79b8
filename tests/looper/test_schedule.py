from hypothesis import given
from hypothesis import strategies as st

from stepkeeper.looper._schedule import Schedule


def test_a_long_tick_skips_to_the_next_point_of_the_grid():
    schedule = Schedule(50, first=1000)
    assert (schedule.advance(1010), schedule.due) == (0, 1050)
    assert (schedule.advance(2060), schedule.due) == (20, 2100)


def test_an_interval_of_zero_is_always_due_and_misses_nothing():
    schedule = Schedule(0, first=5)
    assert (schedule.advance(900), schedule.due) == (0, 900)


def test_after_is_due_at_the_next_multiple():
    assert [Schedule.after(10, position).due for position in (0, 9, 10, 11)] == [10, 10, 20, 20]


@given(st.integers(1, 1000), st.integers(0, 10**18), st.lists(st.integers(0, 10_000)))
def test_every_point_of_the_grid_is_run_or_counted_as_missed(interval, first, delays):
    schedule, accounted = Schedule(interval, first), 0
    for delay in delays:
        now = schedule.due + delay
        accounted += 1 + schedule.advance(now)
        assert now < schedule.due <= now + interval
        assert schedule.due == first + accounted * interval
