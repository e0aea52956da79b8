"""Whom `join` waits for, for how long, and what it says about those that are left."""

import gc
import queue
import sys
import threading
import weakref

import pytest

from stepkeeper import Coordinator, LooperThread
from stepkeeper._base import _latch
from stepkeeper.coordinator import _join


@pytest.fixture
def stick():
    """Start a looper or a plain thread that is blocked until the test ends."""
    release, threads = threading.Event(), []

    def start(coord, plain=False):
        inside = threading.Event()

        def stand_here():
            inside.set()
            release.wait()

        if plain:
            threads.append(threading.Thread(target=stand_here, name="stuck", daemon=True))
            coord.register_thread(threads[-1])
        else:
            threads.append(LooperThread(coord, 60, stand_here, name="stuck"))
        threads[-1].start()
        inside.wait()
        return threads[-1]

    yield start
    release.set()
    for thread in threads:
        thread.join()


@pytest.fixture
def join_is_waiting(monkeypatch):
    """An event that is set when the test's own thread first blocks in `join`."""
    waiting, wait, tester = threading.Event(), _latch.Latch.wait, threading.current_thread()

    def announce(*args):
        if threading.current_thread() is tester and sys._getframe(1).f_code is Coordinator.join.__code__:
            waiting.set()
        return wait(*args)

    monkeypatch.setattr(_latch.Latch, "wait", announce)
    return waiting


def test_join_is_woken_by_a_thread_that_ends_by_itself_and_does_not_poll(monkeypatch, join_is_waiting):
    monkeypatch.setattr(_latch, "MAIN_THREAD_SLICE_SECS", 3600)
    coord = Coordinator()
    thread = threading.Thread(target=join_is_waiting.wait)
    thread.start()
    coord.join([thread])
    assert not thread.is_alive()
    assert not coord.should_stop()


@pytest.mark.parametrize("plain", [False, True])
def test_join_waits_for_a_thread_that_is_about_to_start(plain, monkeypatch, join_is_waiting):
    monkeypatch.setattr(_join, "START_WINDOW_SECS", 60)
    coord = Coordinator()
    late = (
        threading.Thread(target=coord.request_stop) if plain else LooperThread(coord, 0, coord.request_stop)
    )
    coord.register_thread(late)
    threading.Thread(target=lambda: join_is_waiting.wait() and late.start()).start()
    coord.join()
    assert coord.should_stop()


def test_a_thread_that_never_starts_does_not_hang_join(monkeypatch):
    monkeypatch.setattr(_join, "START_WINDOW_SECS", 0.02)
    coord = Coordinator()
    coord.join([LooperThread(coord, None), threading.Thread()])
    assert coord.joined


@pytest.mark.parametrize("plain", [False, True])
def test_a_registered_thread_may_join_the_others(plain):
    coord, outcome = Coordinator(), []
    other = LooperThread.loop(coord, 60, int)

    def stop_and_join():
        coord.request_stop()
        coord.join()
        outcome.append(other.is_alive())

    thread = threading.Thread(target=stop_and_join) if plain else LooperThread(coord, None, stop_and_join)
    coord.register_thread(thread)
    thread.start()
    thread.join()
    assert outcome == [False]


def test_join_follows_threads_that_register_while_it_waits(join_is_waiting):
    coord, ran = Coordinator(), []

    def relay(left):
        join_is_waiting.wait()
        ran.append(left)
        if left:
            coord.register_thread(successor := threading.Thread(target=relay, args=[left - 1]))
            successor.start()

    coord.register_thread(first := threading.Thread(target=relay, args=[200]))
    first.start()
    coord.join()
    assert len(ran) == 201


@pytest.mark.parametrize("plain", [False, True])
def test_a_stuck_thread_is_named_once_and_shown_where_it_stands(stick, plain):
    coord = Coordinator()
    thread = stick(coord, plain)
    coord.request_stop()
    with pytest.raises(RuntimeError, match="threads still running: stuck\n") as caught:
        coord.join([thread], stop_grace_period_secs=0.01)
    (note,) = caught.value.__notes__
    assert "in stand_here" in note


def test_an_error_and_a_stuck_thread_are_both_reported(stick):
    coord = Coordinator()
    stick(coord)
    coord.request_stop(KeyError())
    with pytest.raises(KeyError, match="in stand_here"):
        coord.join(stop_grace_period_secs=0)


def test_the_grace_period_starts_at_the_stop(stick, join_is_waiting):
    coord = Coordinator()
    stick(coord)
    threading.Thread(target=lambda: join_is_waiting.wait() and coord.request_stop()).start()
    with pytest.raises(RuntimeError, match="stuck"):
        coord.join(stop_grace_period_secs=0)
    assert coord.should_stop()


def test_a_thread_that_join_gave_up_on_is_not_waited_for_again(stick):
    with Coordinator() as coord:
        thread = stick(coord)
        coord.request_stop()
        coord.join(stop_grace_period_secs=0, ignore_live_threads=True)
    assert thread.is_alive()


def test_finished_threads_are_not_kept():
    coord, references = Coordinator(), []
    coord.request_stop()
    for number in range(200):
        thread = LooperThread(coord, None) if number % 2 else threading.Thread()
        coord.register_thread(thread)
        thread.start()
        thread.join()
        references.append(weakref.ref(thread))
    del thread
    gc.collect()
    assert not any(reference() for reference in references)
    assert coord._control.members.others([]) == []


def test_on_stop_wakes_a_looper_that_is_blocked_on_a_queue():
    items, got, inside = queue.Queue(), [], threading.Event()
    with Coordinator() as coord:
        coord.on_stop(lambda: items.put("wake up"))
        LooperThread.loop(coord, None, lambda: (inside.set(), got.append(items.get())))
        inside.wait()
    assert got == ["wake up"]


def test_on_stop_runs_if_the_stop_came_first_and_its_error_reaches_join():
    coord = Coordinator()
    coord.request_stop()
    coord.on_stop(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        coord.join()


def test_stop_after_stops_with_its_own_reason_and_raises_nothing():
    with Coordinator() as coord:
        coord.stop_after(0.01)
        coord.wait_for_stop()
    assert (coord.stop_reason.kind, coord.stop_reason.detail) == ("time_limit", "0.01 s passed")


def test_stop_after_and_on_stop_work_after_an_earlier_join():
    coord, called = Coordinator(), threading.Event()
    coord.join()
    coord.on_stop(called.set)
    coord.stop_after(0.01)
    assert called.wait(30)


@pytest.mark.parametrize("stop", [False, True])
def test_time_limits_and_callbacks_leave_no_thread_behind(stop):
    coord, before, calls = Coordinator(), set(threading.enumerate()), []
    coord.stop_after(float("inf"))
    coord.on_stop(lambda: calls.append(1))
    helpers = set(threading.enumerate()) - before
    if stop:
        coord.request_stop()
    coord.join()
    coord.clear_stop()
    for helper in helpers:
        helper.join()
    assert (len(helpers), len(calls), coord.should_stop()) == (2, stop, False)


@pytest.mark.parametrize("plain", [False, True])
def test_a_thread_that_is_stuck_freeing_its_locals_does_not_outlast_the_grace_period(plain):
    coord, local, stuck, release = Coordinator(), threading.local(), threading.Event(), threading.Event()

    class Connection:
        def __del__(self):
            stuck.set()
            release.wait()

    def work():
        local.connection = Connection()
        coord.request_stop()

    thread = threading.Thread(target=work, daemon=True) if plain else LooperThread(coord, None, work)
    thread.start()
    stuck.wait()
    try:
        with pytest.raises(RuntimeError, match="in __del__"):
            coord.join([thread], stop_grace_period_secs=0.05)
    finally:
        release.set()


def test_join_ends_for_a_process_that_something_else_has_reaped(run_program):
    result = run_program("""
        import multiprocessing, signal, time
        from stepkeeper import Coordinator
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        (process := multiprocessing.get_context("fork").Process(target=time.sleep, args=[0.1])).start()
        Coordinator().join([process])
    """)
    assert (result.returncode, result.stderr) == (0, "")


def test_threads_that_are_stuck_freeing_their_locals_share_one_last_instant():
    coord, local, stuck, release = Coordinator(), threading.local(), threading.Semaphore(0), threading.Event()
    waits = []

    class Connection:
        def __del__(self):
            stuck.release()
            release.wait()

    class Worker(LooperThread):
        def run_loop(self):
            local.connection = Connection()
            all_connected.wait()

        def join(self, timeout=None):
            waits.append(timeout)

    all_connected = threading.Barrier(5, coord.request_stop)
    workers = [Worker(coord, None) for _ in range(5)]
    for worker in workers:
        worker.start()
    for _ in workers:
        stuck.acquire()
    try:
        with pytest.raises(RuntimeError, match="Worker " * 4):
            coord.join(stop_grace_period_secs=0.05)
    finally:
        release.set()
    assert sum(waits) <= 0.02
