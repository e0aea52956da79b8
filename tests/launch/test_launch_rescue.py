"""What a death costs under the launcher, and when the program is started again."""

import signal

import numpy as np
import pytest
from cli_support import command, rows_of, status_of

from stepkeeper import Checkpointer

TRAINS = """
    import ctypes, numpy as np
    from crash_support import await_background, snapshot_after_step, snapshot_only_on_request
    from stepkeeper import Run

    snapshot_only_on_request()
    rng = np.random.default_rng(0)
    state = {{"begun": np.zeros(1000), "ended": np.zeros(1000), "rng": rng}}
    with Run("run", state, progress=False, {options}) as run:
        print("from", run.step, flush=True)
        for step in run.steps(20):
            state["begun"] += rng.random()
            if step % 3 == 2:
                snapshot_after_step(run)
            await_background(run)
            {fault}
            state["ended"] += state["begun"]
            run.log(total=state["ended"][0])
    print(state["ended"].sum())
"""
KILL = "os.kill(os.getpid(), signal.SIGKILL)"


def program(fault="pass", options=""):
    return TRAINS.format(fault=fault, options=options)


@pytest.fixture(scope="module")
def unbroken():
    """The last line and the metrics, as numpy alone gives them."""
    rng, begun, ended, rows = np.random.default_rng(0), np.zeros(1000), np.zeros(1000), []
    for step in range(20):
        begun += rng.random()
        ended += begun
        rows.append({"step": step, "total": ended[0]})
    return str(ended.sum()), rows


@pytest.mark.parametrize(
    ("death", "ending"),
    [
        (KILL, "killed by SIGKILL"),
        ("ctypes.string_at(0)", "killed by SIGSEGV"),
        ("os._exit(3)", "killed by an abrupt exit with status 3"),
        ("os.kill(os.getppid(), signal.SIGKILL); time.sleep(60)", "killed by SIGKILL"),
        ("1 / 0", "failed with ZeroDivisionError"),
        ("sys.exit(2)", "stopped by sys.exit(2)"),
    ],
)
def test_any_death_costs_the_steps_since_the_snapshot_and_status_says_how_many(
    launches, unbroken, death, ending
):
    result = launches.run(program(f"if (attempt, step) == (1, 11): {death}"))
    assert (result.returncode, result.stdout.splitlines()) == (0, ["from 0", "from 9", unbroken[0]]), (
        result.stderr
    )
    folder = launches.folder / "run"
    assert rows_of(folder) == unbroken[1]
    [crash] = status_of(folder)["crashes"]
    assert (crash["step"], crash["lost_steps"], crash["is_exact"]) == (11, 2, True)
    assert 0 < crash["restart_secs"] < 60
    command("report", folder, "-o", folder / "report.html")
    page = (folder / "report.html").read_text().partition("What each crash cost")[2].partition("</table>")[0]
    for shown in (command("status", folder).stdout, page):
        assert ending in shown
        assert "at least" not in shown


def test_a_kill_in_the_middle_of_a_copy_leaves_the_snapshot_before(launches, unbroken):
    half_a_copy = f"lambda self, sources, targets: (copy(self, sources[:1], targets[:1]), {KILL})"
    fault = f"""if (attempt, step) == (1, 11):
                from stepkeeper._frameworks._numpy import ADAPTER
                copy, type(ADAPTER).copy = type(ADAPTER).copy, {half_a_copy}"""
    assert launches.run(program(fault)).stdout.splitlines() == ["from 0", "from 9", unbroken[0]]


def test_a_save_that_was_being_written_is_rescued_with_its_reason_to_be_kept(launches):
    fault = f"if (attempt, step) == (1, 9): os.pwrite = lambda *_: {KILL}"
    assert "from 10" in launches.run(program(fault, "keep=1, keep_every=10")).stdout
    assert Checkpointer(launches.folder / "run/checkpoints").steps() == [10, 20]


def test_with_no_restart_the_rescued_step_is_an_ordinary_checkpoint(launches):
    result = launches.run(program(f"if step == 11: {KILL}"), "--max-restarts=0")
    assert (result.returncode, launches.starts) == (-signal.SIGKILL, 1)
    assert command("inspect", "--verify", launches.folder / "run").exit_code == 0
    assert status_of(launches.folder / "run")["checkpoints"] == [9]


def test_a_program_that_keeps_failing_at_one_step_ends_the_launcher_with_its_status(launches):
    result = launches.run(program("if step == 11: sys.exit(7)"), "--max-restarts=2")
    assert (result.returncode, launches.starts) == (7, 3)
    assert "giving up, since it gets no further" in result.stderr


def test_the_count_begins_again_whenever_an_attempt_gets_further(launches, unbroken):
    result = launches.run(program(f"if step == attempt + 3 < 9: {KILL}"), "--max-restarts=1")
    assert (result.returncode, launches.starts, result.stdout.split()[-1]) == (0, 6, unbroken[0])


def test_a_failure_after_the_run_has_finished_is_not_repeated(launches):
    assert (launches.run(program() + "    sys.exit('the score is too low')").returncode, launches.starts) == (
        1,
        1,
    )


def test_quitting_the_debugger_quits(launches):
    result = launches.finish(launches.start(program("step == 5 and breakpoint()")), "quit\ny\n")
    assert (result.returncode, launches.starts) == (1, 1)


def test_a_program_whose_output_has_lost_its_reader_is_not_started_again(launches):
    launcher = launches.start(program("step == 5 and print(input(), flush=True)"))
    launcher.stdout.readline(), launcher.stdout.close()
    launcher.stdin.write("line\n"), launcher.stdin.close()
    assert "BrokenPipeError" in launcher.stderr.read()
    assert (launcher.wait() > 0, launches.starts) == (True, 1)


def test_a_thread_that_never_ends_does_not_hold_up_the_restart(launches, unbroken):
    fault = """if (attempt, step) == (1, 11):
                import threading
                sys.modules["stepkeeper_starter._failures"].THREADS_SECS = 0.1
                threading.Thread(target=threading.Event().wait, name="prefetcher").start()
                raise ValueError"""
    result = launches.run(program(fault))
    assert result.stdout.splitlines() == ["from 0", "from 9", unbroken[0]]
    assert "threads still run: prefetcher" in result.stderr


def test_the_time_until_it_trains_again_includes_the_wait_for_the_first_batch(launches):
    source = """
        from stepkeeper import Run

        def slow_to_start():
            time.sleep(1.5 * (attempt > 1))
            yield from range(3)

        with Run("run", {"x": 0}) as run:
            for _ in run.batches(slow_to_start()):
                attempt == 1 and os._exit(1)
    """
    launches.run(source)
    assert status_of(launches.folder / "run")["crashes"][0]["restart_secs"] > 1.5


def test_a_new_folder_at_each_start_is_named_and_is_no_progress(launches):
    result = launches.run(program("step == 5 and 1 / 0").replace('"run"', 'f"run-{attempt}"'))
    assert (result.returncode, launches.starts) == (1, 4)
    assert f"does not go on from {launches.folder / 'run-1'}" in result.stderr


def test_a_program_of_two_runs_goes_on_in_the_second(launches, unbroken):
    first = program(options="resume=False").replace('"run"', '"first"')
    result = launches.run(first + program(f"if (attempt, step) == (1, 11): {KILL}", "resume=False"))
    assert result.stdout.splitlines()[-4:] == ["from 20", unbroken[0], "from 9", unbroken[0]]
    assert "does not go on" not in result.stderr


@pytest.mark.parametrize("death", [KILL, "1 / 0"])
def test_rescues_do_not_push_out_the_checkpoints_that_the_program_asked_for(launches, death):
    fault = f"""if step == 10 + 3 * attempt: {death}
            if step in (2, 5): run.save()
            if step == 19: os._exit(0)"""
    launches.run(program(fault, "keep=2"))
    assert Checkpointer(launches.folder / "run/checkpoints").steps() == [3, 6, 15, 18]


def test_a_limit_on_the_size_of_files_does_not_fail_a_save(launches):
    limit = "\n    import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))"
    result = launches.run(limit + program())
    assert "the launcher cannot hold this snapshot" in result.stderr
    assert Checkpointer(launches.folder / "run/checkpoints").steps() == [20]


def test_a_restart_is_not_refused_by_resume_false_and_has_no_more_time(launches):
    fault = (
        f"if step == 11: print(run._attempt._options.time_limit.deadline, flush=True); attempt > 1 or {KILL}"
    )
    result = launches.run(program(fault, "resume=False, time_limit_secs=1000"))
    _, deadline, resumed, same_deadline, _ = result.stdout.splitlines()
    assert (resumed, same_deadline) == ("from 9", deadline)


def test_a_run_in_a_process_below_the_program_is_rescued_too(launches, unbroken):
    launches.write(
        "inner.py", program(f"import os, signal, sys; (sys.argv[1], step) == ('1', 11) and {KILL}")
    )
    source = """
        import subprocess
        sys.exit(abs(subprocess.run([sys.executable, "inner.py", str(attempt)]).returncode))
    """
    assert launches.run(source).stdout.splitlines() == ["from 0", "from 9", unbroken[0]]


def test_a_folder_that_was_deleted_is_not_made_anew_by_a_rescue(launches):
    fault = f"if step == 11: __import__('shutil').rmtree('run', ignore_errors=True); {KILL}"
    launches.run(program(fault), "--max-restarts=0")
    assert not (launches.folder / "run/checkpoints").exists()


def test_a_variable_that_was_only_inherited_does_no_harm(run_program, monkeypatch):
    monkeypatch.setenv("STEPKEEPER_LAUNCHER", "stepkeeper-of-a-launcher-that-has-ended")
    result = run_program("import stepkeeper\nwith stepkeeper.Run('run') as run: print(list(run.steps(2)))")
    assert result.stdout == "[0, 1]\n"
