import queue

from stepkeeper.looper import Schedule, SlowingSchedule, Ticker

SECOND = 10**9


def test_a_slowing_schedule_pauses_longer_with_age_up_to_its_limit():
    schedule = SlowingSchedule(100 * SECOND, first_secs=1, longest_secs=5, growth=0.5)
    dues = []
    for _ in range(6):
        dues.append(schedule.due / SECOND - 100)
        schedule.advance(schedule.due)
    assert dues == [1, 2.5, 4.75, 8.125, 13.125, 18.125]


def test_a_ticker_ticks_out_of_turn_each_time_that_it_is_woken_and_never_after_its_stop():
    ticks, ticker = queue.SimpleQueue(), Ticker("upkeep")
    ticker.start(Schedule(3600 * SECOND, first=2**62), lambda: ticks.put("tick"))
    for _ in range(3):
        ticker.wake()
        assert ticks.get(timeout=30) == "tick"
    ticker.stop()
    ticker.wake()
    assert ticks.empty()
