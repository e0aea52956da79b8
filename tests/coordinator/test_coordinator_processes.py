"""Interpreter exit, forks and multiprocessing."""

import pytest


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


def test_a_child_forked_during_the_first_log_line_can_log(run_program):
    result = run_program("""
        import logging, os, signal, sys, threading
        from stepkeeper import Coordinator, LooperThread

        class Watch:
            def find_spec(self, name, *rest):
                if name == "structlog._config" and not importing.is_set():
                    importing.set()

        importing = threading.Event()
        sys.meta_path.insert(0, Watch())
        LooperThread.loop(Coordinator(), None, lambda: 1 / 0)
        importing.wait()
        if not (pid := os.fork()):
            signal.alarm(20)
            logging.basicConfig(stream=sys.stdout)
            with Coordinator().stop_on_exception():
                raise KeyError("in the child")
            os._exit(0)
        os.waitpid(pid, 0)
    """)
    assert "KeyError: 'in the child'" in result.stdout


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
        os.waitpid(pid, 0)
    """)
    assert result.returncode == 0, result.stderr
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
    assert result.stdout == "tidied\n0\n"
    assert result.stderr.count("nobody joined") == 1
