"""With no handlers, a Ctrl-C is raised wherever the main thread stands. Here it comes at every such place."""

import logging
import signal
import sys
import threading
import time

import anyio
import pytest

from stepkeeper import Coordinator, LooperTask, LooperThread
from stepkeeper.coordinator import _coordinator, _ctrl_c, _errors


@pytest.fixture(autouse=True)
def quiet_and_impatient(monkeypatch):
    monkeypatch.setattr(_coordinator, "GRACE_SECS", 20)
    monkeypatch.setattr(Coordinator.join, "__defaults__", (None, 20, False))
    monkeypatch.setattr(logging.getLogger("stepkeeper"), "disabled", True)


def send_once_blocked_in_join(signum):
    main = threading.get_ident()

    def is_blocked():
        frame = sys._current_frames()[main]
        waits = frame.f_code.co_name in ("wait", "_wait_for_tstate_lock")
        return (
            frame.f_back.f_code.co_name == "join" if waits else frame.f_code is threading.Thread.join.__code__
        )

    def send():
        while not is_blocked():
            time.sleep(0.005)
        signal.pthread_kill(main, signum)

    threading.Thread(target=send, daemon=True).start()


class Program:
    """Keeps the coordinator of its last run, and the hooks and threads that have begun and not ended."""

    def begin(self):
        self.coord, self.open = Coordinator(), []
        return self.coord

    def looper(self, kind=LooperThread):
        marks = self.open

        class Marked(kind):
            def start_loop(self):
                marks.append("looper")

            def stop_loop(self):
                marks.remove("looper")

        return Marked(self.coord, 60)

    def start_plain_thread(self):
        coord, marks = self.coord, self.open

        def linger():
            coord.wait_for_stop()
            time.sleep(0.002)
            marks.remove("plain")

        marks.append("plain")
        coord.register_thread(thread := threading.Thread(target=linger, daemon=True))
        thread.start()
        return thread

    def check(self, ctrl_c, raised, entries=("Coordinator.__exit__", "Coordinator.__aexit__")):
        # No Python code can catch what is raised before its own first line.
        if ctrl_c.beginning_of in entries and not self.coord.joined:
            self.coord.__exit__(None, None, None)
        assert type(raised) is KeyboardInterrupt, ctrl_c.where
        assert not hasattr(raised, "__notes__"), ctrl_c.where
        assert self.open == [], ctrl_c.where


def test_a_block_stops_and_joins_its_threads_and_raises_the_ctrl_c(at_every_instant):
    program = Program()

    def run(arm):
        with program.begin() as coord:
            program.start_plain_thread()
            arm()
            coord.stop_after(60)
            coord.on_stop(int)
            (looper := program.looper()).start()
            with coord.stats.span("wait"):
                looper.join(1e-4)
            looper.is_alive()
            del looper
            coord.request_stop()

    for ctrl_c, raised in at_every_instant(run):
        program.check(ctrl_c, raised)


def test_a_ctrl_c_while_handlers_come_and_go_leaves_none_behind(at_every_instant):
    program = Program()

    def run(arm):
        with program.begin() as coord:
            program.looper().start()
            arm()
            coord.stop_on_signals(signal.SIGINT)

    for ctrl_c, raised in at_every_instant(run):
        program.check(ctrl_c, raised)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler, ctrl_c.where


def test_a_ctrl_c_while_leaving_loses_no_error(at_every_instant):
    program, errors = Program(), []

    def run(arm):
        errors[:] = OSError("first"), ValueError("second")
        with program.begin() as coord:
            program.looper().start()
            coord.request_stop(errors[0])
            coord.request_stop(errors[1])
            arm()

    for ctrl_c, raised in at_every_instant(run):
        if ctrl_c.beginning_of == "Coordinator.__exit__":
            with pytest.raises(OSError, match="first"):
                program.coord.__exit__(None, None, None)
            continue
        assert errors[0] in (raised, raised.__context__), ctrl_c.where
        assert "ValueError: second" in errors[0].__notes__[0], ctrl_c.where
        assert program.open == [], ctrl_c.where
    assert not any(id(error) in _errors.unclaimed for error in errors)


def test_a_plain_join_stops_and_joins_its_threads_and_raises_the_ctrl_c(at_every_instant):
    program = Program()

    def run(arm):
        coord = program.begin()
        program.looper().start()
        program.start_plain_thread()
        coord.stop_after(0.01)
        arm()
        coord.join()

    for ctrl_c, raised in at_every_instant(run):
        program.check(ctrl_c, raised, entries=["Coordinator.join"])


@pytest.mark.parametrize("plain", [False, True])
def test_a_ctrl_c_in_a_threads_own_join_does_not_make_it_look_ended(plain):
    program = Program()
    with pytest.raises(KeyboardInterrupt), program.begin():  # noqa: PT012
        thread = program.start_plain_thread() if plain else LooperThread.loop(program.coord, 60, int)
        send_once_blocked_in_join(signal.SIGINT)
        try:
            thread.join()
        finally:
            looked_alive = thread.is_alive()
    assert program.open == []
    assert plain or looked_alive


@pytest.mark.parametrize("block", [False, True])
def test_a_ctrl_c_that_python_drops_in_a_finalizer_still_interrupts(block, monkeypatch):
    printed = []
    monkeypatch.setattr(sys, "unraisablehook", printed.append)
    monkeypatch.setattr(_ctrl_c, "_listeners", {})
    coord = Coordinator()
    looper = LooperThread.loop(coord, 60, int)

    class Garbage:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    signal_handler = signal.signal(signal.SIGUSR2, lambda *_: Garbage() and None)
    try:
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            if block:
                with coord:
                    Garbage()
                    assert coord.should_stop()
            else:
                send_once_blocked_in_join(signal.SIGUSR2)
                coord.join()
    finally:
        signal.signal(signal.SIGUSR2, signal_handler)
    assert (coord.stop_reason.detail, looper.is_alive(), len(printed)) == ("SIGINT", False, 1)
    assert sys.unraisablehook == printed.append


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_an_async_block_joins_its_loopers_and_raises_the_ctrl_c_bare(at_every_instant, backend):
    program = Program()

    async def main(arm):
        async with program.begin() as coord, anyio.create_task_group() as tasks:
            program.looper().start()
            tasks.start_soon(program.looper(LooperTask).run)
            arm()
            await coord.wait_for_stop_async(1e-3)
            coord.request_stop()
        sys.setprofile(None)

    for ctrl_c, raised in at_every_instant(lambda arm: anyio.run(main, arm, backend=backend)):
        program.check(ctrl_c, raised)


@pytest.mark.parametrize("inside", ["a looper", "stop_on_exception"])
def test_a_ctrl_c_that_a_task_group_wraps_further_in_is_raised_bare_too(inside):
    async def interrupted():
        async with anyio.create_task_group():
            signal.raise_signal(signal.SIGINT)

    async def main():
        async with Coordinator() as coord:
            if inside == "a looper":
                await LooperTask(coord, 60, interrupted).run()
            else:
                with coord.stop_on_exception():
                    await interrupted()

    with pytest.raises(KeyboardInterrupt):
        anyio.run(main, backend="trio")
