"""Async code: one suite, run on asyncio and on trio."""

import asyncio
import threading

import anyio
import pytest

from stepkeeper import Coordinator, LooperTask, LooperThread, OutOfRangeError
from stepkeeper.looper import _looper

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


class Tidy(LooperTask):
    tidied = False

    async def stop_loop(self):
        await anyio.sleep(0.001)
        self.tidied = True


def three_ticks(seen):
    async def tick():
        await anyio.sleep(0)
        seen.append(threading.current_thread())
        if len(seen) == 3:
            raise OutOfRangeError

    return tick


@pytest.mark.parametrize("interval", [None, 0.001])
async def test_a_task_ticks_on_the_callers_thread_and_is_recorded(interval):
    coord, seen = Coordinator(), []
    task = Tidy(coord, interval, three_ticks(seen))
    await task.run()
    assert (seen, task.tidied, task.is_alive()) == ([threading.current_thread()] * 3, True, False)
    assert [(row.name, row.count, row.errors) for row in coord.stats.summary()] == [("tick", 3, 0)]
    with pytest.raises(RuntimeError, match="run already"):
        await task.run()


@pytest.mark.parametrize("interval", [None, 0.001])
async def test_a_thread_awaits_an_async_target(interval, anyio_backend):
    coord, seen = Coordinator(), []
    thread = LooperThread.loop(coord, interval, three_ticks(seen), backend=anyio_backend)
    await coord.join_async()
    assert (seen, thread.is_alive()) == ([thread] * 3, False)
    assert coord.stats.summary()[0].count == 3


async def test_a_threads_async_hooks_share_one_event_loop(anyio_backend):
    class Hooked(LooperThread):
        async def start_loop(self):
            self.token = anyio.lowlevel.current_token()

        async def stop_loop(self):
            raise ValueError(self.token == anyio.lowlevel.current_token())

    coord = Coordinator()
    Hooked(coord, None, coord.request_stop, backend=anyio_backend).start()
    with pytest.raises(ValueError, match="True"):
        await coord.join_async()


async def test_a_stop_from_a_thread_wakes_every_task_with_no_thread_of_their_own():
    coord, before = Coordinator(), set(threading.enumerate())
    tasks = [Tidy(coord, 3600) for _ in range(300)]
    async with anyio.create_task_group() as group:
        for task in tasks:
            group.start_soon(task.run)
        group.start_soon(coord.wait_for_stop_async)
        await anyio.wait_all_tasks_blocked()
        assert set(threading.enumerate()) <= before
        threading.Thread(target=coord.request_stop).start()
        await coord.join_async()
        assert all(task.tidied for task in tasks)


async def test_a_continuous_task_lets_others_run():
    async with Coordinator() as coord, anyio.create_task_group() as group:
        group.start_soon(LooperTask(coord, None, int).run)
        assert not await coord.wait_for_stop_async(0.01)
        coord.request_stop()
    assert coord.stats.summary()[0].count > 0


@pytest.mark.parametrize("target", [int, anyio.sleep_forever])
async def test_cancellation_runs_stop_loop_and_is_no_error(target):
    coord = Coordinator()
    task = Tidy(coord, 3600, target)
    async with anyio.create_task_group() as group:
        group.start_soon(task.run)
        await anyio.wait_all_tasks_blocked()
        group.cancel_scope.cancel()
    assert (task.tidied, coord.should_stop(), coord.errors) == (True, False, [])
    assert coord.stats.summary()[0].errors == 0
    assert not coord._stop.requested.wakers


async def test_an_error_in_a_task_stops_threads_and_comes_out_of_the_block():
    coord = Coordinator()
    thread, task = LooperThread.loop(coord, 3600, int), Tidy(coord, None, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        async with coord:
            await task.run()
    assert (task.tidied, thread.is_alive()) == (True, False)


async def test_leaving_the_block_waits_for_a_task_that_was_only_just_spawned():
    for _ in range(20):  # trio orders tasks at random
        async with anyio.create_task_group() as group:
            async with Coordinator() as coord:
                group.start_soon((task := Tidy(coord, 3600)).run)
            assert task.tidied


async def test_a_cancelled_block_still_joins_its_threads():
    with anyio.CancelScope() as scope:
        async with Coordinator() as coord:
            thread = LooperThread.loop(coord, 3600, int)
            scope.cancel()
            with coord.stop_on_exception():
                await anyio.sleep_forever()
    assert (scope.cancelled_caught, thread.is_alive(), coord.errors) == (True, False, [])


async def test_a_task_may_join_the_others():
    async def stop_and_join():
        coord.request_stop()
        await coord.join_async()

    coord = Coordinator()
    await LooperTask(coord, None, stop_and_join).run()
    assert (coord.joined, coord.errors) == (True, [])


async def test_a_stuck_task_is_shown_where_it_stands():
    async def stand_here():
        coord.request_stop()
        await anyio.sleep_forever()

    coord = Coordinator()
    async with anyio.create_task_group() as group:
        group.start_soon(LooperTask(coord, None, stand_here).run)
        with pytest.raises(RuntimeError, match="in stand_here"):
            await coord.join_async(stop_grace_period_secs=0.01)
        group.cancel_scope.cancel()


@pytest.mark.parametrize("join", [Coordinator.join, lambda coord: coord.__exit__(None, None, None)])
async def test_a_blocking_join_on_the_tasks_own_loop_points_to_join_async(join):
    coord = Coordinator()
    async with anyio.create_task_group() as group:
        group.start_soon((task := Tidy(coord, 3600, name="beat")).run)
        await anyio.wait_all_tasks_blocked()
        with pytest.raises(RuntimeError, match=r"beat\. Use `await coord.join_async"):
            join(coord)
        coord.request_stop()
        await coord.join_async()
        assert task.tidied


async def test_a_blocking_join_on_another_thread_waits_for_tasks():
    coord = Coordinator()
    async with anyio.create_task_group() as group:
        group.start_soon((task := Tidy(coord, None, coord.request_stop)).run)
        await anyio.wait_all_tasks_blocked()
        await anyio.to_thread.run_sync(coord.join)
        assert task.tidied


async def test_spans_in_interleaved_tasks_record_their_own_times():
    coord, entered, left = Coordinator(), anyio.Event(), anyio.Event()

    async def first():
        with coord.stats.span("work"):
            await entered.wait()
        left.set()

    async with anyio.create_task_group() as group:
        group.start_soon(first)
        await anyio.wait_all_tasks_blocked()
        with coord.stats.span("work"):
            entered.set()
            await left.wait()
    one, two = [
        (node.all_start_nanos, node.all_start_nanos + node.all_end_rel_nanos)
        for node in coord.stats.device_step_stats().node_stats
    ]
    assert one[0] < two[0] < one[1] < two[1]


async def test_a_timer_that_fires_early_causes_no_extra_tick(monkeypatch):
    async def wake_at_once(latch, timeout):
        return latch.is_set

    monkeypatch.setattr(_looper, "wait_async", wake_at_once)
    coord = Coordinator()
    await LooperTask(coord, 0.005, three_ticks([])).run()
    first, _, last = coord.stats.device_step_stats().node_stats
    assert last.all_start_nanos - first.scheduled_nanos >= 10**7


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_awaiting_something_that_was_cancelled_is_an_error(anyio_backend):
    (future := asyncio.get_running_loop().create_future()).cancel()
    coord = Coordinator()
    await LooperTask(coord, None, lambda: future).run()
    with pytest.raises(RuntimeError, match="awaited something that was cancelled"):
        await coord.join_async()
