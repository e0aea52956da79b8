"""Signals pass through the launcher once, and nothing outlives it."""

import os
import shutil
import signal
import subprocess

import psutil
import pytest
from cli_support import command, status_of, until
from launch_support import LAUNCH, marked

RUNS_ON = """
    from stepkeeper import Run

    with Run("run", {"x": 0}, progress=False) as run:
        print(os.getpid(), flush=True)
        for step in run.steps():
            time.sleep(0.3)
"""
LEAVES_PROCESSES = """
    import multiprocessing, subprocess
    from multiprocessing.shared_memory import SharedMemory

    deaf = "import signal, time; signal.signal(15, signal.SIG_IGN); print(flush=True); time.sleep(600)"
    daemon = subprocess.Popen([sys.executable, "-c", deaf], start_new_session=True, stdout=subprocess.PIPE)
    daemon.stdout.readline()
    multiprocessing.get_context("fork").Process(target=time.sleep, args=[600]).start()
    print(os.getpid(), os.getppid(), SharedMemory(create=True, size=100).name, flush=True)
    time.sleep(600)
"""


@pytest.mark.parametrize("whom", ["launcher", "group", "program"])
@pytest.mark.parametrize(("signum", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, -signal.SIGINT)])
def test_a_signal_saves_the_step_and_ends_the_launcher_with_the_programs_status(
    launches, whom, signum, status
):
    launcher = launches.start(RUNS_ON, start_new_session=True)
    program = int(launcher.stdout.readline())
    os.kill({"launcher": launcher.pid, "group": -launcher.pid, "program": program}[whom], signum)
    result = launches.finish(launcher)
    assert (result.returncode, launches.starts) == (status, 1)
    found = status_of(launches.folder / "run")
    assert (found["ending"]["kind"], found["lost_steps"]) == ("signal", 0)


def test_a_signal_to_the_group_reaches_a_program_that_has_left_it(launches):
    launcher = launches.start("\n    os.setpgrp()" + RUNS_ON, start_new_session=True)
    launcher.stdout.readline()
    os.killpg(launcher.pid, signal.SIGTERM)
    assert launches.finish(launcher).returncode == 143


def test_each_signal_reaches_a_programs_own_handler_exactly_once(launches):
    source = """
        signal.signal(signal.SIGUSR2, lambda *_: os.write(1, b"heard\\n"))
        print("ready", flush=True)
        input()
        time.sleep(0.2)
    """
    launcher = launches.start(source, start_new_session=True)
    launcher.stdout.readline()
    for pid in (launcher.pid, -launcher.pid, launcher.pid):
        os.kill(pid, signal.SIGUSR2)
        assert launcher.stdout.readline() == "heard\n"
        until(lambda: not pending_in(launches))
    assert launches.finish(launcher, "\n").stdout == ""


def pending_in(launches):
    """The warden takes its copy of a signal when the launcher speaks of it. The template never does."""
    warden = sorted(marked(launches.mark), key=lambda each: len(each.parents()))[2]
    with open(f"/proc/{warden.pid}/status") as status:
        return any(line.startswith("ShdPnd") and int(line.split()[1], 16) for line in status)


def test_stop_and_the_time_limit_end_the_launcher(launches):
    launcher = launches.start(RUNS_ON)
    launcher.stdout.readline()
    command("stop", launches.folder / "run")
    assert launches.finish(launcher).returncode == 130
    assert launches.run(RUNS_ON.replace("progress=False", "time_limit_secs=0.5")).returncode == 75
    assert launches.starts == 2


def test_a_stop_between_two_attempts_is_obeyed_by_the_second(launches):
    launcher = launches.start("\n    attempt > 1 and (print(flush=True), input())" + RUNS_ON)
    os.kill(int(launcher.stdout.readline()), signal.SIGKILL)
    launcher.stdout.readline()
    assert "is starting it again" in command("status", launches.folder / "run").stdout
    stop = launches.popen([*LAUNCH[:-1], "stop", "--wait", "run"])
    assert "asked attempt 2" in stop.stdout.readline()
    launcher.communicate("\n")
    assert (launcher.returncode, launches.starts) == (130, 2)
    assert "stopped by `stepkeeper stop`" in launches.finish(stop).stdout


def test_a_program_that_is_killed_after_a_signal_to_the_launcher_is_not_started_again(launches):
    source = """
        signal.signal(signal.SIGTERM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        print(flush=True)
        time.sleep(600)
    """
    launcher = launches.start(source)
    launcher.stdout.readline()
    launcher.terminate()
    assert (launches.finish(launcher).returncode, launches.starts) == (-signal.SIGKILL, 1)


def test_what_nohup_ignores_stays_ignored(launches):
    result = launches.finish(launches.start("print(signal.getsignal(signal.SIGHUP).name)", before=["nohup"]))
    assert result.stdout == "SIG_IGN\n"


def test_as_process_1(launches):
    unshare = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("a namespace of processes is not allowed here")
    outside = launches.start("\n    attempt == 1 and os.kill(os.getpid(), 9)" + RUNS_ON, before=unshare)
    outside.stdout.readline()
    [launcher] = psutil.Process(outside.pid).children()
    launcher.terminate()
    assert launches.finish(outside).returncode == 143
    assert status_of(launches.folder / "run")["ending"]["detail"] == "SIGTERM"


@pytest.mark.parametrize("victim", ["launcher", "warden", "program"])
def test_no_process_and_no_memory_outlives_it(launches, victim):
    launcher = launches.start(LEAVES_PROCESSES, "--max-restarts=0")
    program, warden, memory = launcher.stdout.readline().split()
    os.kill(
        {"launcher": launcher.pid, "warden": int(warden), "program": int(program)}[victim], signal.SIGKILL
    )
    assert launcher.wait() == -signal.SIGKILL
    if victim == "launcher":
        until(lambda: not marked(launches.mark))
    launches.finish(launcher)
    assert not os.path.exists(f"/dev/shm/{memory}")


def test_a_process_that_the_shell_started_for_its_output_is_spared(launches):
    shell = ["bash", "-c", 'exec > >(sleep 1.5; cat); exec "$@"', "-"]
    launcher = launches.start("print('shown')", before=shell)
    assert launcher.communicate()[0] == "shown\n"
