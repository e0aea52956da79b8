"""Interpreter exit, forks and multiprocessing."""

import pytest

pytestmark = pytest.mark.cold  # what has been imported bears on forks and on the exit


def test_exit_during_a_tick_lets_it_end_and_runs_stop_loop(run_program, tmp_path):
    result = run_program("""
        import threading, time
        from stepkeeper import Coordinator, LooperThread

        class Writer(LooperThread):
            def run_loop(self):
                with open("out", "w") as file:
                    file.write("first half, ")
                    inside.set()
                    self._coord.wait_for_stop()
                    time.sleep(0.1)
                    file.write("second half")

            def stop_loop(self):
                print("tidied")

        inside = threading.Event()
        Writer(Coordinator(), None).start()
        inside.wait()
    """)
    assert (result.returncode, result.stdout, result.stderr) == (0, "tidied\n", "")
    assert (tmp_path / "out").read_text() == "first half, second half"


def test_exit_waits_a_bounded_time_and_only_for_what_still_runs(run_program):
    result = run_program("""
        import threading, time
        from stepkeeper import Coordinator, LooperThread
        from stepkeeper.coordinator import _exit

        class OwnRun(LooperThread):
            def run(self):
                pass

        def stand_here():
            inside.set()
            time.sleep(600)

        _exit.EXIT_GRACE_SECS = 0.05
        coord, inside = Coordinator(), threading.Event()
        (ended := OwnRun(coord, None)).start()
        ended.join()
        LooperThread.loop(coord, None, stand_here)
        inside.wait()
    """)
    assert result.returncode == 0
    assert result.stderr.count("is still running") == 1
    assert "in stand_here" in result.stderr


def test_only_errors_that_nobody_joined_for_are_printed_at_exit(run_program):
    result = run_program("""
        import contextlib
        from stepkeeper import Coordinator

        Coordinator().request_stop(ValueError("forgotten"))
        with contextlib.suppress(ValueError), Coordinator() as coord:
            coord.request_stop(ValueError("handled"))
            coord.request_stop(ValueError("handled too"))
    """)
    assert (
        result.stderr == "stepkeeper: nobody joined the coordinator for this error:\nValueError: forgotten\n"
    )


def test_a_child_forked_from_a_busy_coordinator_never_hangs(run_program):
    result = run_program("""
        import os, signal, sys, threading
        from stepkeeper import Coordinator, LooperThread

        sys.setswitchinterval(1e-4)
        with Coordinator() as coord:
            coord.stop_on_signals()
            LooperThread.loop(coord, None, int)
            LooperThread.loop(coord, None, coord.stats.summary)
            LooperThread.loop(coord, 1e-4, lambda: coord.wait_for_stop(0))
            coord.register_thread(plain := threading.Thread(target=coord.wait_for_stop))
            plain.start()
            coord.on_stop(int)
            for _ in range(40):
                if not (pid := os.fork()):
                    signal.alarm(30)
                    LooperThread.loop(coord, None, coord.request_stop, name="in the child")
                    coord.join()
                    os._exit("in the child" not in [row.name for row in coord.stats.summary()])
                assert os.waitpid(pid, 0)[1] == 0
            print(coord.should_stop())
    """)
    assert (result.returncode, result.stdout) == (0, "False\n"), result.stderr


def test_the_first_log_line_imports_nothing_and_so_draws_no_random_number(run_program):
    result = run_program("""
        import contextlib, random, sys
        from stepkeeper import Coordinator, LooperThread

        coord = Coordinator()
        before, modules = random.getstate(), set(sys.modules)
        LooperThread.loop(coord, None, lambda: 1 / 0)
        with contextlib.suppress(ZeroDivisionError):
            coord.join()
        print(random.getstate() == before, [name for name in {*sys.modules} - modules if name[0] != "_"])
    """)
    assert "ZeroDivisionError" in result.stderr
    assert result.stdout == "True []\n"


def test_a_forked_child_has_the_old_handlers_and_none_of_the_parents_errors(run_program):
    result = run_program("""
        import os, signal, sys, time
        from stepkeeper import Coordinator

        coord = Coordinator()
        coord.stop_on_signals()
        coord.request_stop(ValueError("the parent's"))
        for _ in range(20):
            if not (pid := os.fork()):
                time.sleep(30)
                os._exit(0)
            os.kill(pid, signal.SIGTERM)
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGTERM
        if not (pid := os.fork()):
            sys.exit()
        print(os.waitpid(pid, 0)[1])
    """)
    assert (result.stdout, result.returncode) == ("0\n", 1), result.stderr
    assert result.stderr.count("the parent's") == 1


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_multiprocessing_child_ends_its_loopers_and_can_be_joined(run_program, method):
    result = run_program(f"""
        import multiprocessing
        from stepkeeper import Coordinator, LooperThread

        class Tidy(LooperThread):
            def stop_loop(self):
                print("tidied")
                raise OSError("in the child")

        def child():
            Tidy(Coordinator(), 600).start()

        if __name__ == "__main__":
            coord = Coordinator()
            coord.stop_on_signals()
            (process := multiprocessing.get_context("{method}").Process(target=child)).start()
            coord.join([process])
            print(process.exitcode)
    """)
    assert result.stdout == "tidied\n1\n"
    assert result.stderr.count("nobody joined") == 1


@pytest.mark.parametrize(
    ("then", "status"),
    [
        ("", 1),
        ("coord.should_stop()", 1),
        ("sys.exit(0)", 1),
        ("coord.errors", 0),
        ("coord.stop_reason", 0),
        ("coord.errors and sys.exit(3)", 3),
        ("coord.clear_stop()", 0),
    ],
)
def test_an_error_that_nobody_joined_for_or_looked_at_fails_the_program(run_program, tmp_path, then, status):
    result = run_program(f"""
        import atexit, sys
        atexit.register(print, "an earlier exit handler")
        from stepkeeper import Coordinator

        never_closed = open("results.txt", "w")
        never_closed.write("still in the buffer")
        coord = Coordinator()
        with coord.stop_on_exception():
            misspelt_name
        {then}
    """)
    assert (result.returncode, result.stdout) == (status, "an earlier exit handler\n")
    assert (tmp_path / "results.txt").read_text() == "still in the buffer"


def test_a_child_that_fails_by_itself_still_prints_why(run_program):
    result = run_program("""
        import multiprocessing
        from stepkeeper import Coordinator

        def child():
            Coordinator().request_stop(ValueError("forgotten"))
            raise KeyError("its own")

        multiprocessing.get_context("fork").Process(target=child).start()
    """)
    assert "ValueError: forgotten" in result.stderr
    assert "KeyError: 'its own'" in result.stderr


def test_no_module_that_we_import_late_brings_a_pair_of_fork_hooks(run_program):
    """A fork that waits for such an import would release a lock that it never took."""
    result = run_program("""
        import os, sys, threading
        from stepkeeper import Run

        def register(register=os.register_at_fork, **hooks):
            if "before" in hooks and threading.current_thread() is not threading.main_thread():
                print(sys._getframe(1).f_globals["__name__"])
            register(**hooks)

        os.register_at_fork = register
        with Run("run", save_every_steps=2, progress=True) as run:
            run.every(lambda step: 0, steps=2, then=lambda _: run.log(late=1))
            for step in run.steps(6):
                run.log(loss=1.0)
    """)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
