"""`join_async` at the end of a task group's body, as the manual advises."""

import signal
import sys

import anyio
import pytest

from stepkeeper import Coordinator, LooperTask, LooperThread, Preempted

pytestmark = pytest.mark.parametrize("backend", ["asyncio", "trio"])


def run_in_group(backend, start, **join_options):
    async def main():
        async with Coordinator() as coord, anyio.create_task_group() as tasks:
            await start(coord, tasks)
            await coord.join_async(**join_options)

    anyio.run(main, backend=backend)


@pytest.mark.parametrize("stuck_in", ["run_loop", "stop_loop"])
def test_a_stuck_task_is_a_bare_runtime_error_that_shows_where_it_stands(backend, stuck_in):
    async def start(coord, tasks):
        inside = anyio.Event()

        async def stand_here():
            coord.request_stop()
            inside.set()
            await anyio.sleep_forever()

        task = LooperTask(coord, 60, coord.request_stop)
        setattr(task, stuck_in, stand_here)
        tasks.start_soon(task.run)
        await inside.wait()

    with pytest.raises(RuntimeError, match=r"(?s)still running.*in stand_here"):
        run_in_group(backend, start, stop_grace_period_secs=0.05)


@pytest.mark.parametrize("before_the_join", [False, True])
def test_a_signal_sets_the_status_although_a_looper_exits_well(backend, before_the_join, caplog):
    async def start(coord, tasks):
        coord.stop_on_signals()
        looper = LooperThread(coord, 60)
        looper.stop_loop = sys.exit
        looper.start()
        signal.raise_signal(signal.SIGTERM)
        if before_the_join:
            looper.join()
            coord.raise_requested_exception()

    with pytest.raises(Preempted, match="status 143"):
        run_in_group(backend, start)
    assert "being handled" not in caplog.text


@pytest.mark.parametrize("in_a_tick", [False, True])
def test_a_second_ctrl_c_in_the_join_waits_for_no_stop_loop(backend, in_a_tick, monkeypatch):
    tidied = []

    class Slow(LooperTask):
        async def stop_loop(self):
            await anyio.sleep(10)
            tidied.append(self)

    async def interrupted(*wait):
        await anyio.sleep(0.01)
        raise KeyboardInterrupt

    async def start(coord, tasks):
        tasks.start_soon(Slow(coord, 60, anyio.sleep_forever if in_a_tick else None).run)
        await anyio.wait_all_tasks_blocked()
        monkeypatch.setattr("stepkeeper.coordinator._coordinator.wait_for_either", interrupted)

    with pytest.raises(KeyboardInterrupt):
        run_in_group(backend, start)
    assert not tidied
