"""The program sees what it would under `python`."""

import os
import pty
import signal
import sys
import zipapp

import pytest
from cli_support import command
from launch_support import LAUNCH

SHOWS_ITSELF = '''
    """Its docstring."""
    import multiprocessing, os, pickle, signal, sys

    class Settings: ...

    def in_child():
        print("child", __name__, sys.argv[1:], flush=True)

    if __name__ == "__main__":
        print(sys.argv, sys.orig_argv, sys.path, sys.flags)
        print(__doc__, __file__, __package__, __spec__ and __spec__.name, type(__loader__).__name__)
        print(type(__builtins__).__name__, [name for name in globals() if name[0] != "_"])
        print(type(pickle.loads(pickle.dumps(Settings()))), "numpy" in sys.modules, input(), os.getpgrp())
        print([signal.getsignal(each) for each in range(1, 32)], signal.pthread_sigmask(signal.SIG_BLOCK, []))
        print(sorted(os.environ.keys() - {"STEPKEEPER_LAUNCHER"}), flush=True)
        for method in ("spawn", "forkserver"):
            (child := multiprocessing.get_context(method).Process(target=in_child)).start()
            child.join()
'''


@pytest.mark.parametrize(
    ("flags", "program"),
    [([], ["app/train.py"]), (["-u", "-P"], ["link.py"]), ([], ["-m", "app.train"]), (["-O"], ["app.pyz"])],
)
def test_arguments_main_stdin_signals_and_children(launches, flags, program):
    for name in ("app/train.py", "app/__main__.py"):
        launches.write(name, SHOWS_ITSELF)
    (launches.folder / "link.py").symlink_to("app/train.py")
    zipapp.create_archive(launches.folder / "app")
    arguments = [*program, "--max-restarts", "-h", "two words", "--", ""]
    plain, launched = (
        launches.finish(launches.popen([sys.executable, *flags, *prefix, *arguments]), "typed\n")
        for prefix in ([], LAUNCH[1:])
    )
    assert "typed" in plain.stdout
    assert (launched.returncode, launched.stdout) == (plain.returncode, plain.stdout), launched.stderr


@pytest.mark.parametrize(
    "source",
    [
        "def f(): 1 / 0\nf()",
        "def (",
        "import missing_module",
        "raise SystemExit('why')",
        "raise SystemExit(7)",
        "raise KeyboardInterrupt",
        "import os; os.kill(os.getpid(), 15)",
        "import atexit, threading\natexit.register(print, 2)\nthreading.Timer(0.1, print, [1]).start()",
        "# -*- coding: utf-8 -*-\r\nprint('é')",
        "\ufeffprint(1)",
    ],
)
def test_a_program_that_enters_no_run_ends_just_the_same(launches, source):
    launches.write("train.py", source)
    plain, launched = (launches.finish(launches.popen([*each, "train.py"])) for each in (LAUNCH[:1], LAUNCH))
    assert (launched.returncode, launched.stdout, launched.stderr) == (
        plain.returncode,
        plain.stdout,
        plain.stderr,
    )


def test_a_flag_may_be_joined_to_the_m(launches):
    launches.write("train.py", "import sys; print(sys.flags.optimize)")
    launcher = launches.popen([sys.executable, "-Om", "stepkeeper", "launch", "train.py"])
    assert launches.finish(launcher).stdout == "1\n"


def test_the_terminal_is_the_programs_after_a_restart_too_and_one_ctrl_c_is_one(launches):
    source = """
        from stepkeeper import Run

        with Run("run", {"x": 0}, progress=False) as run:
            for step in run.steps(1):
                if attempt == 1:
                    os._exit(1)
                print("ready", sys.stdout.isatty(), os.tcgetpgrp(0) == os.getpgrp(), flush=True)
                print("got", input(), flush=True)
                time.sleep(0.5)
    """
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    launcher = launches.start(source, **streams, preexec_fn=lambda: os.login_tty(0))
    shown = b""
    for awaited, typed in (
        (b"ready True True", b"\x03line\n"),
        (b"got line", b""),
        (b"step 1 is saved", b""),
    ):
        while awaited not in shown:
            shown += os.read(ours, 1000)
        os.write(ours, typed)
    assert launcher.wait() == -signal.SIGINT
    assert launches.starts == 2
    os.close(ours), os.close(theirs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["absent.py"], "there is no script 'absent.py'"), (["-m"], "name of a module")],
)
def test_what_cannot_be_run_is_refused(arguments, message):
    result = command("launch", *arguments)
    assert result.exit_code == 2
    assert message in result.output
