"""Interruptions that come by a side door: asyncio's cancellation, `clear_stop`, other exit handlers."""

import asyncio
import signal
import threading

import pytest

from stepkeeper import Coordinator, LooperTask, LooperThread, Preempted


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_ctrl_c_during_join_async_stops_and_joins_the_loopers(run_program, backend):
    source = """
        import os, signal, sys, threading, anyio
        from stepkeeper import Coordinator, LooperThread
        signal.signal(signal.SIGINT, signal.default_int_handler)
        coord = Coordinator()
        looper = LooperThread.loop(coord, 60, int)
        async def main():
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
            await coord.join_async()
        try:
            anyio.run(main, backend=sys.argv[1])
        except KeyboardInterrupt:
            print(coord.stop_reason.detail, looper.is_alive())
    """
    assert run_program(source, backend).stdout == "SIGINT False\n"


def test_cancelling_a_task_that_is_leaving_async_with_does_not_abandon_the_join():
    async def main():
        task, loop, cancelled = asyncio.current_task(), asyncio.get_running_loop(), threading.Event()

        class Failing(LooperThread):
            def stop_loop(self):
                loop.call_soon_threadsafe(lambda: (task.cancel(), loop.call_later(0.05, cancelled.set)))
                cancelled.wait(5)
                raise OSError("the last write failed")

        async with Coordinator() as coord:
            Failing(coord, 60).start()

    with pytest.raises(OSError, match="last write"):
        asyncio.run(main())


def test_clear_stop_in_a_with_block_does_not_erase_a_signal():
    with pytest.raises(Preempted), Coordinator() as coord:  # noqa: PT012
        coord.stop_on_signals()
        signal.raise_signal(signal.SIGTERM)
        coord.join()
        coord.clear_stop()
        pytest.fail("the next phase began")


def test_a_tick_ends_before_later_exit_handlers_run(run_program):
    result = run_program("""
        import atexit, threading
        from stepkeeper import Coordinator, LooperThread
        coord, ticking = Coordinator(), threading.Event()
        LooperThread.loop(coord, 60, lambda: (ticking.set(), coord.wait_for_stop(), print("tick ended")))
        atexit.register(print, "cleaned up")
        ticking.wait()
    """)
    assert result.stdout == "tick ended\ncleaned up\n"


def test_a_hook_that_is_a_generator_is_refused():
    class Lazy(LooperThread):
        def run_loop(self):
            yield

    with pytest.raises(TypeError, match="'run_loop' is a generator"):
        Lazy(Coordinator(), 1)


def test_an_error_from_a_join_inside_a_task_group_leaves_the_block_as_it_was():
    def fail():
        try:
            {}["setting"]
        except KeyError:
            raise OSError("no fallback either")  # noqa: B904

    async def main():
        async with Coordinator() as coord, asyncio.TaskGroup() as tasks:
            tasks.create_task(LooperTask(coord, 60, fail).run())
            await coord.join_async()

    with pytest.raises(OSError, match="no fallback") as caught:
        asyncio.run(main())
    assert type(caught.value.__context__) is KeyError
    assert not hasattr(caught.value, "__notes__")


@pytest.mark.parametrize("library", ["asyncio", "trio"])
@pytest.mark.parametrize("loaded", ["sys", "sys, anyio"])
def test_waiting_and_joining_import_nothing_that_a_ctrl_c_could_leave_half_loaded(
    run_program, library, loaded
):
    result = run_program(f"""
        import {loaded}, {library} as library
        from stepkeeper import Coordinator, LooperTask

        class Task(LooperTask):
            async def stop_loop(self):
                await library.sleep(0)

        async def main():
            before = set(sys.modules)
            async with Coordinator() as coord:
                await Task(coord, 60, coord.request_stop).run()
                await coord.wait_for_stop_async()
                await coord.join_async()
            print(set(sys.modules) - before)

        library.run(main() if library.__name__ == "asyncio" else main)
    """)
    assert (result.stdout, result.stderr) == ("set()\n", "")
