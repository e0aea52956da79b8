"""Real signals, sent to real processes."""

import runpy
import signal
import textwrap
from pathlib import Path

import pytest

PRELUDE = """
import os, signal, sys, threading, time
from stepkeeper import Coordinator, LooperThread, Preempted
from stepkeeper._base._latch import Latch

# Whatever started the tests may have been ignoring these.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

class Tidy(LooperThread):
    def stop_loop(self):
        print("tidied")

def stick(coord):
    inside = threading.Event()

    def stand_here():
        inside.set()
        coord.wait_for_stop()
        print("stopping")
        time.sleep(600)

    LooperThread.loop(coord, None, stand_here)
    inside.wait()

def announce_join():
    '''Print "ready" once the main thread is waiting inside `join`.'''
    def watch():
        while sys._current_frames()[threading.main_thread().ident].f_code is not Latch.wait.__code__:
            time.sleep(0.005)
        print("ready")

    threading.Thread(target=watch, daemon=True).start()
"""


def program(source):
    return PRELUDE + textwrap.dedent(source)


def send_after(process, line, signum):
    assert process.stdout.readline() == line + "\n", process.stderr.read()
    process.send_signal(signum)


def outcome(process):
    process.wait(timeout=60)
    return process.returncode, process.stdout.read(), process.stderr.read()


@pytest.mark.parametrize(
    ("name", "status"), [("SIGTERM", 143), ("SIGHUP", 129), ("SIGUSR1", 128 + signal.SIGUSR1), ("SIGINT", -2)]
)
def test_a_signal_stops_the_loopers_and_sets_the_status(start_program, name, status):
    source = """
        with Coordinator() as coord:
            coord.stop_on_signals()
            looper = Tidy(coord, 60)
            looper.start()
            print("ready")
            looper.join()
            print(coord.stop_reason.kind, coord.stop_reason.detail)
        print("after the block")
    """
    process = start_program(program(source))
    send_after(process, "ready", signal.Signals[name])
    code, stdout, stderr = outcome(process)
    assert (code, stdout) == (status, f"tidied\nsignal {name}\n")
    assert stderr.endswith("KeyboardInterrupt\n") if name == "SIGINT" else stderr == ""


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("coord.request_stop(); term()", 143),
        ("term(); term(); signal.raise_signal(signal.SIGHUP)", 143),
        ("term(); sys.exit(0)", 143),
        ("term(); coord.request_stop(SystemExit(0))", 143),
        ("term(); coord.join()", 143),
        ("term(); coord.join(); term()", 143),
        ("term(); sys.exit(7)", 7),
        ("term(); coord.request_stop(OSError())", 1),
    ],
)
def test_an_interrupted_block_never_exits_with_status_zero(run_program, body, status):
    source = f"""
        term = lambda: signal.raise_signal(signal.SIGTERM)
        with Coordinator() as coord:
            coord.stop_on_signals()
            {body}
    """
    assert run_program(program(source)).returncode == status


def test_earlier_handlers_come_back_and_coordinators_nest(run_program):
    source = """
        signal.signal(signal.SIGTERM, mine := lambda *_: print("mine"))
        try:
            with Coordinator() as outer:
                outer.stop_on_signals()
                with Coordinator() as inner:
                    inner.stop_on_signals()
                with Coordinator() as inner:
                    inner.stop_on_signals(signal.SIGTERM)
                    signal.raise_signal(signal.SIGTERM)
        except Preempted as preempted:
            print(preempted, inner.stop_reason.kind, outer.stop_reason.kind)
        assert signal.getsignal(signal.SIGTERM) is mine
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert signal.getsignal(signal.SIGHUP) is signal.SIG_DFL
    """
    result = run_program(program(source))
    assert (result.stdout, result.stderr) == ("SIGTERM (status 143) signal signal\n", "")


def test_a_handler_that_chains_to_ours_stays_and_reaches_the_one_before(run_program):
    source = """
        signal.signal(signal.SIGTERM, lambda *_: print("oldest"))
        with Coordinator() as coord:
            coord.stop_on_signals()
            ours = signal.signal(signal.SIGTERM, lambda *args: (print("chained"), ours(*args)))
        with Coordinator() as coord:
            coord.stop_on_signals()
        signal.raise_signal(signal.SIGTERM)
    """
    result = run_program(program(source))
    assert (result.stdout, result.stderr) == ("chained\noldest\n", "")


def test_a_signal_kills_again_after_a_join_on_another_thread(run_program):
    source = """
        coord = Coordinator()
        coord.stop_on_signals()
        (thread := threading.Thread(target=coord.join)).start()
        thread.join()
        signal.raise_signal(signal.SIGTERM)
    """
    assert run_program(program(source)).returncode == -signal.SIGTERM


def test_the_program_runs_where_a_signal_is_ignored_missing_or_out_of_reach(run_program):
    source = """
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        with Coordinator() as coord:
            coord.stop_on_signals()
            signal.raise_signal(signal.SIGHUP)
            print(coord.should_stop(), signal.getsignal(signal.Signals.SIGUSR1) is signal.SIG_DFL)
        (thread := threading.Thread(target=Coordinator().stop_on_signals)).start()
        thread.join()
    """
    result = run_program("import signal; del signal.SIGUSR1" + program(source))
    assert (result.returncode, result.stdout) == (0, "False True\n")
    assert "only the main thread" in result.stderr


def test_a_signal_that_lands_on_another_thread_wakes_the_main_thread(run_program):
    source = """
        import asyncio, contextlib

        def signal_this_thread():
            time.sleep(0.05)
            signal.pthread_kill(threading.get_ident(), signal.SIGTERM)

        for wait in (Coordinator.wait_for_stop, lambda coord: asyncio.run(coord.wait_for_stop_async())):
            coord = Coordinator()
            coord.stop_on_signals(signal.SIGTERM)
            LooperThread.loop(coord, 600, signal_this_thread)
            print(wait(coord))
            with contextlib.suppress(Preempted):
                coord.join()
    """
    assert run_program(program(source)).stdout == "True\nTrue\n"


def test_request_stop_never_deadlocks_in_a_signal_handler(run_program):
    source = """
        signal.signal(signal.SIGALRM, lambda *_: coord.request_stop())
        for turn in range(2000):
            coord = Coordinator()
            signal.setitimer(signal.ITIMER_REAL, 1e-6 * (1 + turn % 97))
            while not coord.wait_for_stop(1e-6):
                coord.join()
            coord.request_stop()
        print("done")
    """
    assert run_program(program(source)).stdout == "done\n"


def test_ctrl_c_during_join_stops_the_loopers_and_waits_for_them(start_program):
    source = """
        coord = Coordinator()
        Tidy(coord, 60).start()
        announce_join()
        try:
            coord.join()
        except KeyboardInterrupt:
            print("interrupted", coord.stop_reason.detail, coord.joined)
    """
    process = start_program(program(source))
    send_after(process, "ready", signal.SIGINT)
    assert outcome(process) == (0, "tidied\ninterrupted SIGINT True\n", "")


@pytest.mark.parametrize("handlers", [False, True])
@pytest.mark.parametrize("wait", ["inner.wait_for_stop()", "inner.join()"])
def test_a_second_ctrl_c_ends_the_program_at_once(start_program, handlers, wait):
    source = f"""
        from stepkeeper.coordinator import _exit

        _exit.EXIT_GRACE_SECS = 600
        with Coordinator() as outer, Coordinator() as inner:
            if {handlers}:
                inner.stop_on_signals()
            LooperThread.loop(outer, None, time.sleep, [600])
            stick(inner)
            print("ready")
            {wait}
    """
    process = start_program(program(source))
    send_after(process, "ready", signal.SIGINT)
    send_after(process, "stopping", signal.SIGINT)
    assert outcome(process)[0] == -signal.SIGINT


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("handlers", [False, True])
@pytest.mark.parametrize("wait", ["wait_for_stop_async", "join_async"])
def test_a_second_ctrl_c_ends_an_async_program_at_once(start_program, backend, handlers, wait):
    source = f"""
        import anyio
        from stepkeeper.coordinator import _exit

        def stand_here():
            # asyncio itself can lose a task to a second Ctrl-C that lands while its loop is busy.
            waiters = threading.current_thread()._stepkeeper_member.ended.wakers
            main_function = lambda: sys._current_frames()[threading.main_thread().ident].f_code.co_name
            in_grace_period = lambda: any(not isinstance(key, Latch) for key in waiters.copy())
            while not (in_grace_period() and main_function() in ("select", "get_events")):
                time.sleep(0.005)
            print("stopping")
            time.sleep(600)

        async def main():
            async with Coordinator() as coord, anyio.create_task_group():
                if {handlers}:
                    coord.stop_on_signals()
                inside = threading.Event()
                LooperThread.loop(coord, None, lambda: (inside.set(), stand_here()))
                inside.wait()
                print("ready")
                await coord.{wait}()

        _exit.EXIT_GRACE_SECS = 600
        anyio.run(main, backend="{backend}")
    """
    process = start_program(program(source))
    send_after(process, "ready", signal.SIGINT)
    send_after(process, "stopping", signal.SIGINT)
    assert outcome(process)[0] == -signal.SIGINT


def test_threads_that_hold_up_a_signal_are_named_and_not_waited_for_again_at_exit(run_program):
    source = """
        from stepkeeper.coordinator import _exit, _join

        _join.NOTICE_SECS, _exit.EXIT_GRACE_SECS = 0, 0.5
        with Coordinator() as coord:
            coord.stop_on_signals()
            stick(coord)
            signal.raise_signal(signal.SIGTERM)
            coord.join(stop_grace_period_secs=0.5, ignore_live_threads=True)
            wait = Latch.wait
            Latch.wait = lambda latch, secs: print("waits at exit:", secs > 0) or wait(latch, secs)
    """
    result = run_program(program(source))
    assert (result.returncode, result.stdout.splitlines()[-1]) == (143, "waits at exit: False")
    assert "(a second Ctrl-C quits) threads='stand_here'" in result.stderr


def test_stop_on_exception_does_not_swallow_a_second_ctrl_c(run_program):
    source = """
        coord = Coordinator()
        coord.stop_on_signals()
        with coord.stop_on_exception():
            signal.raise_signal(signal.SIGINT)
            coord.clear_stop()
            signal.raise_signal(signal.SIGINT)
            print("the count starts again after clear_stop")
            signal.raise_signal(signal.SIGINT)
        print("swallowed")
    """
    result = run_program(program(source))
    assert (result.returncode, result.stdout) == (-2, "the count starts again after clear_stop\n")


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize(("signum", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, -2)])
def test_a_signal_stops_an_async_program(start_program, backend, signum, status):
    source = f"""
        import anyio
        from stepkeeper import LooperTask

        class Task(LooperTask):
            async def stop_loop(self):
                await anyio.sleep(0)
                print("tidied")

        async def main():
            async with Coordinator() as coord, anyio.create_task_group() as group:
                coord.stop_on_signals()
                group.start_soon(Task(coord, 600, print, ["ready"]).run)

        anyio.run(main, backend="{backend}")
    """
    process = start_program(program(source))
    send_after(process, "ready", signum)
    assert outcome(process)[:2] == (status, "tidied\n")


def test_a_pause_of_the_process_causes_no_burst(run_program):
    source = """
        import subprocess

        def tick():
            starts.append(time.monotonic())
            if len(starts) == 1:
                subprocess.Popen(f"kill -STOP {os.getpid()}; sleep 0.6; kill -CONT {os.getpid()}", shell=True)
            if len(starts) > 3 and starts[-3] - starts[-4] > 0.5:
                coord.request_stop()

        starts, coord = [], Coordinator()
        LooperThread.loop(coord, 0.05, tick)
        coord.join()
        print(starts[-1] - starts[-3], coord.stats.summary()[0].missed)
    """
    three_ticks_took, missed = map(float, run_program(program(source)).stdout.split())
    assert three_ticks_took >= 0.05
    assert missed >= 9


def test_signals_at_random_instants_never_hang_or_give_a_wrong_status():
    stress = runpy.run_path(str(Path(__file__).parents[1] / "stress" / "stress_signals.py"))
    assert stress["failures"](runs=20, seed=0) == []


def test_a_signal_that_comes_late_in_a_long_join_is_told_what_holds_it_up(start_program):
    source = """
        from stepkeeper.coordinator import _join

        def announce(join, give_notice=_join.Join._give_notice):
            _join.Join._give_notice = give_notice
            give_notice(join)
            print("late")

        _join.NOTICE_SECS, _join.Join._give_notice = 0, announce
        with Coordinator() as coord:
            coord.stop_on_signals()
            inside = threading.Event()
            LooperThread.loop(coord, None, lambda: (inside.set(), time.sleep(600)), name="slow")
            inside.wait()
            coord.request_stop()
            coord.join(stop_grace_period_secs=10)
    """
    process = start_program(program(source))
    send_after(process, "late", signal.SIGTERM)
    assert "(a second Ctrl-C quits) threads='slow'" in process.stderr.readline()


def test_a_dropped_ctrl_c_that_clear_stop_raises_is_not_taken_for_a_second(run_program):
    source = """
        import atexit

        class Garbage:
            def __del__(self):
                signal.raise_signal(signal.SIGINT)

        with Coordinator() as coord:
            atexit.register(lambda: print("joined:", coord.joined))
            Garbage()
            coord.clear_stop()
    """
    result = run_program(program(source))
    assert (result.returncode, result.stdout) == (-signal.SIGINT, "joined: True\n")


SIGNALLED = """
import asyncio
coord = Coordinator()
coord.stop_on_signals()
Tidy(coord, 600).start()
signal.raise_signal(getattr(signal, sys.argv[1]))
"""


@pytest.mark.parametrize("join", ["coord.join()", "asyncio.run(coord.join_async())"])
@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 143), ("SIGINT", -signal.SIGINT)])
def test_a_plain_join_raises_after_a_handled_signal(run_program, join, name, status):
    result = run_program(program(f"{SIGNALLED}{join}\nprint('complete')"), name)
    assert (result.returncode, result.stdout) == (status, "tidied\n")


@pytest.mark.parametrize(
    ("rest", "status", "printed"),
    [
        ("try: coord.join()\nexcept Preempted: coord.join(); print('handled')", 0, "handled"),
        ("try: 1 / 0\nfinally: coord.join()", 1, "ZeroDivisionError"),
        ("with coord: coord.join(); print('saved')", 143, "saved"),
    ],
    ids=["once", "never over an error", "at the end of a block"],
)
def test_when_join_raises_for_a_signal(run_program, rest, status, printed):
    result = run_program(program(SIGNALLED + rest), "SIGTERM")
    assert result.returncode == status
    assert printed in result.stdout + result.stderr
