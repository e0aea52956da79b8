"""Each row of the table of endings."""

import json
import os
import signal
import threading
import time

import numpy as np
import pytest

from stepkeeper import Checkpointer, Coordinator, LooperThread, OutOfRangeError, Preempted, Run


def saved(directory):
    """The newest checkpoint's step and count."""
    state = {"count": None}
    return Checkpointer(directory / "checkpoints").restore(state), state["count"]


def count(run, total=None, at=None, act=None):
    for step in run.steps(total):
        run.state["count"] += 1
        if step == at:
            act()


def test_the_last_step_is_durable_before_the_loop_returns(tmp_path):
    with Run(tmp_path, {"count": 0}) as run:
        count(run, 5)
        assert saved(tmp_path) == (5, 5)
        run.state["count"] = "exported"
    assert saved(tmp_path) == (5, 5)


def test_a_stopped_run_goes_on_and_a_finished_one_stays_ended(tmp_path):
    with Run(tmp_path, {"count": 0}) as run:
        count(run, 10, 2, run.request_stop)
        assert (saved(tmp_path), run.should_stop()) == ((3, 3), True)
    with Run(tmp_path, {"count": 0}) as run:
        count(run, 10, 5, run.finish)
        assert saved(tmp_path) == (6, 6)
    with Run(tmp_path, {"count": 0}) as run:
        assert (list(run.steps(10)), run.state["count"], run.should_stop()) == ([], 6, True)


def test_finish_in_mid_epoch_ends_both_loops(tmp_path):
    seen = []
    for _ in range(2):
        with Run(tmp_path) as run:
            for epoch in run.epochs(3):
                for batch in run.batches("abc"):
                    seen.append(batch)
                    if run.step == 3:
                        run.finish()
                seen.append(epoch)
    assert (seen, run.step, run.epoch) == (["a", "b", "c", 0, "a", 1], 4, 1)


@pytest.mark.parametrize("keep_iterator", [False, True])
def test_break_counts_the_step_and_saves_when_the_block_is_left(tmp_path, keep_iterator):
    ran = []
    with Run(tmp_path, {"count": 0}) as run:
        run.every(ran.append, steps=3)
        steps = run.steps()
        for step in steps:
            run.state["count"] += 1
            if step == 2:
                break
        if not keep_iterator:
            del steps
        run.state["count"] += 100
    assert (saved(tmp_path), ran) == ((3, 103), [3])


def test_break_out_of_the_batches_ends_only_that_epoch(tmp_path):
    with Run(tmp_path) as run:
        for _ in run.epochs(2):
            for batch in run.batches(range(9)):
                if batch == 1:
                    break
    assert (run.step, run.epoch) == (4, 2)


def test_break_below_the_batches_counts_the_epoch(tmp_path):
    seen = []
    for _ in range(2):
        with Run(tmp_path) as run:
            for epoch in run.epochs(5):
                list(run.batches("ab"))
                seen.append(epoch)
                break
    assert (seen, run.step) == ([0, 1], 4)


def test_a_step_that_raises_saves_nothing_new(tmp_path):
    with pytest.raises(ZeroDivisionError), Run(tmp_path, {"count": 0}, save_every_steps=4) as run:
        count(run, 10, 6, lambda: 1 / 0)
    assert (saved(tmp_path), run.step, run.coord.stop_reason.kind) == ((4, 4), 6, "error")
    assert [(row.count, row.errors) for row in run.stats.summary() if row.name == "step"] == [(7, 1)]


def test_a_quick_job_that_raises_saves_nothing_new(tmp_path):
    with pytest.raises(ZeroDivisionError), Run(tmp_path, {"count": 0}, save_every_steps=2) as run:  # noqa: PT012
        run.every(lambda step: 1 / (step - 6), steps=3)
        count(run, 10)
    assert (saved(tmp_path), run.step) == ((4, 4), 6)


def test_a_failing_looper_is_raised_from_the_loop_after_a_save(tmp_path):
    with pytest.raises(ZeroDivisionError), Run(tmp_path, {"count": 0}) as run:  # noqa: PT012
        count(run, None, 3, lambda: LooperThread.loop(run.coord, None, lambda: 1 / 0).join())
        pytest.fail("the code after the loop ran")
    assert saved(tmp_path) == (4, 4)


def test_a_looper_that_runs_out_of_input_ends_the_loop_cleanly(tmp_path):
    def read():
        raise OutOfRangeError

    with Run(tmp_path, {"count": 0}, coord=Coordinator()) as run:
        count(run, None, 3, lambda: LooperThread.loop(run.coord, None, read).join())
    assert saved(tmp_path) == (4, 4)


@pytest.mark.parametrize("total", [2, None])
def test_a_failing_then_is_raised_from_the_loop_after_a_save(tmp_path, total):
    with pytest.raises(ZeroDivisionError), Run(tmp_path, {"count": 0}) as run:  # noqa: PT012
        run.every(lambda step: 0, steps=2, then=lambda value: 1 / value)
        count(run, total)
        pytest.fail("the code after the loop ran")
    assert saved(tmp_path) == (run.step, run.step)


def test_a_failed_write_is_raised_from_the_loop_and_the_last_checkpoint_stands(run_program, tmp_path):
    result = run_program("""
        import resource, signal, numpy as np
        from stepkeeper import Run
        from stepkeeper.checkpoint import _retry
        _retry.WAITING_PATIENCE_SECS = 0
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        with Run("run", {"count": 0, "weights": np.zeros(1 << 18)}, save_every_steps=2) as run:
            for step in run.steps(2):
                run.state["count"] += 1
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
            for step in run.steps(4):
                run.state["count"] += 1
            print("after the loop")
    """)
    assert (result.returncode, result.stdout) == (1, "")
    assert "File too large" in result.stderr
    assert saved(tmp_path / "run") == (2, 2)


TRAIN = """
    import sys, time
    from stepkeeper import Run
    with Run("run", {"count": 0}) as run:
        for step in run.steps():
            if step == 2:
                print("in the step")
                sys.stdin.readline()
            run.state["count"] += 1
        print("after the loop")
"""


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGUSR1", "SIGINT"])
def test_a_signal_saves_the_step_in_progress(start_program, tmp_path, name):
    signum = getattr(signal, name)
    process = start_program(TRAIN, stdin=-1)
    process.stdout.readline()
    process.send_signal(signum)
    stdout, stderr = process.communicate("\n")
    assert process.returncode == (-signal.SIGINT if name == "SIGINT" else 128 + signum), stderr
    assert (stdout, saved(tmp_path / "run")) == ("", (3, 3))


def test_a_second_ctrl_c_interrupts_the_step_and_saves_nothing(tmp_path):
    def twice():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        pytest.fail("not interrupted")

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), Run(tmp_path, {"count": 0}, save_every_steps=2) as run:
        count(run, None, 2, twice)
    assert (saved(tmp_path), signal.signal(signal.SIGINT, previous)) == ((2, 2), signal.default_int_handler)


def test_a_signal_after_the_loop_still_fails_the_program(tmp_path):
    with pytest.raises(Preempted), Run(tmp_path, {"count": 0}) as run:  # noqa: PT012
        count(run, 2)
        signal.raise_signal(signal.SIGTERM)


def test_end_step_raises_once_the_checkpoint_is_durable(tmp_path):
    with pytest.raises(Preempted), Run(tmp_path, {"count": 7}) as run:  # noqa: PT012
        signal.raise_signal(signal.SIGTERM)
        try:
            run.end_step()
        finally:
            assert saved(tmp_path) == (1, 7)


@pytest.mark.parametrize("slurm", [False, True])
def test_the_time_limit_stops_the_run_with_status_75(tmp_path, monkeypatch, slurm):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + (2 if slurm else 3600)))
    with (
        pytest.raises(Preempted) as raised,
        Run(tmp_path, {"count": 0}, time_limit_secs=None if slurm else 0.5) as run,
    ):
        count(run, None, 0, run.coord.wait_for_stop)
    assert (raised.value.code, run.coord.stop_reason.kind) == (75, "time_limit")
    assert run.step == 0 or saved(tmp_path) == (1, 1)


def test_the_time_limit_leaves_room_for_the_longest_step():
    with pytest.raises(Preempted), Run(time_limit_secs=4) as run:  # noqa: PT012
        run.stats.series("step").record(1, 1 + 5 * 10**9)
        assert run.coord.wait_for_stop(2.5)
        run.end_step()


def test_a_time_limit_that_passes_after_training_has_ended_is_no_failure(tmp_path):
    with Run(tmp_path, {"count": 0}) as run:
        count(run, 2)
        run.coord.stop_after(0)
        run.coord.wait_for_stop()


def test_a_loop_that_ends_itself_for_the_time_limit_does_not_pass_for_finished(tmp_path):
    with pytest.raises(Preempted), Run(tmp_path, time_limit_secs=0) as run:  # noqa: PT012
        run.coord.wait_for_stop()
        assert run.should_stop()


def test_the_watchdog_prints_every_stack_and_exits_124(run_program, tmp_path):
    result = run_program("""
        import threading, time
        from stepkeeper import Run
        def stuck_in_here():
            threading.Event().wait()
        with Run("run", {"count": 0}, save_every_steps=2, step_timeout_secs=1.5) as run:
            for step in run.steps():
                run.state["count"] += 1
                for _ in range(40 if step == 0 else 0):
                    with run.span("slow but alive"):
                        time.sleep(0.05)
                if step == 3:
                    stuck_in_here()
    """)
    assert result.returncode == 124
    assert "stuck_in_here" in result.stderr
    assert saved(tmp_path / "run") == (2, 2)


@pytest.mark.parametrize("where", ["job", "below"])
def test_a_signal_during_a_slow_validation_is_saved_at_once(start_program, run_program, tmp_path, where):
    source = """
        import sys, threading
        from stepkeeper import Run
        def validate(place):
            run.state["log"].append(place)
            if sys.argv[1] == place:
                print("validating")
                threading.Event().wait()
        with Run("run", {"count": 0, "log": []}) as run:
            run.every(lambda step: validate("fast"), steps=3)
            run.every(lambda step: validate("job"), steps=3)
            for epoch in run.epochs(1):
                for batch in run.batches(range(4)):
                    run.state["count"] += 1
                validate("below")
        print(run.state["count"], *run.state["log"])
    """
    process = start_program(source, where)
    process.stdout.readline()
    process.terminate()
    while saved(tmp_path / "run")[0] is None:
        time.sleep(0.01)
    process.kill()
    process.wait()
    assert saved(tmp_path / "run") == ((3, 3) if where == "job" else (4, 4))
    assert run_program(source, "nowhere").stdout.split() == ["4", "fast", "job", "below"]


@pytest.mark.parametrize(
    ("method", "name"),
    [("fork", "SIGTERM"), ("fork", "SIGINT"), ("spawn", "SIGTERM"), ("forkserver", "SIGTERM")],
)
def test_a_signal_to_the_process_group_spares_the_workers_and_leaves_none(
    start_program, tmp_path, method, name
):
    pytest.importorskip("torch")
    source = """
        import json, multiprocessing, sys
        from torch.utils.data import DataLoader
        from stepkeeper import Run
        if __name__ == "__main__":
            def loader():
                return DataLoader(range(50), num_workers=1, multiprocessing_context=sys.argv[1])
            with Run("run", {"count": 0}) as run:
                for batch in run.batches(loader()):
                    validation = iter(loader())
                    print(json.dumps([child.pid for child in multiprocessing.active_children()]))
                    sys.stdin.readline()
                    run.state["count"] = len(list(validation))
    """
    signum = getattr(signal, name)
    process = start_program(source, method, stdin=-1, start_new_session=True)
    workers = json.loads(process.stdout.readline())
    os.killpg(process.pid, signum)
    _, stderr = process.communicate("\n")
    assert process.returncode == (143 if name == "SIGTERM" else -signum), stderr
    assert (len(workers), saved(tmp_path / "run")) == (2, (1, 50))
    for worker in workers:
        with pytest.raises(ProcessLookupError):
            os.kill(worker, 0)


def test_workers_end_with_a_killed_run_and_the_programs_own_processes_hear_signals(start_program):
    pytest.importorskip("torch")
    source = """
        import multiprocessing, os, time
        from torch.utils.data import DataLoader
        from stepkeeper import Run
        if __name__ == "__main__":
            with Run("run") as run:
                for batch in run.batches(DataLoader(range(50), num_workers=1)):
                    (own := multiprocessing.Process(target=time.sleep, args=[60])).start()
                    own.terminate()
                    own.join()
                    print(own.exitcode)
                    os.kill(os.getpid(), 9)
    """
    # The pipes close only once the worker and the fork servers have ended too.
    assert start_program(source).communicate(timeout=240)[0] == "-15\n"


def test_a_run_leaves_no_thread_and_no_handler_behind(tmp_path):
    before, handler = set(threading.enumerate()), signal.getsignal(signal.SIGTERM)
    with Run(tmp_path, {"count": 0, "w": np.zeros(3)}, time_limit_secs=99, step_timeout_secs=99) as run:
        count(run, 3)
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive(), thread
    assert signal.getsignal(signal.SIGTERM) is handler


def test_a_run_works_off_the_main_thread(tmp_path):
    def train():
        with Run(tmp_path, {"count": 0}) as run:
            count(run, 3)

    thread = threading.Thread(target=train)
    thread.start()
    thread.join()
    assert saved(tmp_path) == (3, 3)


@pytest.mark.parametrize(
    ("end_time", "said"), [(None, "is not set, as before Slurm 23.02"), ("17", "is '17'")]
)
def test_a_slurm_job_whose_end_is_unknown_says_so_once(tmp_path, monkeypatch, caplog, end_time, said):
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    monkeypatch.setenv("SLURM_JOB_END_TIME", end_time or "")
    for limit, count in [(3600, 0), (None, 1), (None, 1)]:
        with Run(tmp_path, time_limit_secs=limit):
            assert caplog.text.count(f"SLURM_JOB_END_TIME {said}") == count
