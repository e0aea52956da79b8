import signal
import subprocess
import sys
import textwrap

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# A shell's background job and nohup start with these ignored, and stepkeeper leaves them so.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture
def start_program(tmp_path):
    """Start Python source as a real process in tmp_path, with text pipes. It is killed after the test."""
    started = []

    def start(source, *args, **popen_options):
        script = tmp_path / f"program_{len(started)}.py"
        script.write_text(textwrap.dedent(source))
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": tmp_path}
        started.append(
            subprocess.Popen([sys.executable, "-u", script, *map(str, args)], **pipes | popen_options)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def run_program(start_program):
    """Run Python source to its end, and return a CompletedProcess."""

    def run(source, *args, timeout=90, **popen_options):
        process = start_program(source, *args, **popen_options)
        stdout, stderr = process.communicate(timeout=timeout)
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    return run
