"""Real launchers, and finding all that they have started."""

import contextlib
import subprocess
import sys
import textwrap
import uuid

import psutil
from crash_support import ENVIRONMENT

LAUNCH = [sys.executable, "-m", "stepkeeper", "launch"]
MARK = "LAUNCHED_BY_TEST"

# Goes above a program. `attempt` counts its starts, from 1.
PREAMBLE = """\
import os, signal, sys, time
with open("starts", "a") as starts:
    starts.write("x")
attempt = os.path.getsize("starts")
"""


def marked(mark):
    """The live processes that have inherited the mark."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(MARK) == mark and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


class Launches:
    def __init__(self, folder):
        self.folder, self.mark = folder, uuid.uuid4().hex
        self.environment = ENVIRONMENT | {MARK: self.mark}

    def write(self, name, source):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(source))

    def start(self, source, *options, before=(), **popen_options):
        self.write("train.py", PREAMBLE + textwrap.dedent(source))
        return self.popen([*before, *LAUNCH, *options, "train.py"], **popen_options)

    def popen(self, command, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(command, **pipes | options, text=True, cwd=self.folder, env=self.environment)

    def run(self, source, *options):
        return self.finish(self.start(source, *options))

    def finish(self, process, typed=""):
        stdout, stderr = process.communicate(typed, timeout=240)
        assert marked(self.mark) == []
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    @property
    def starts(self):
        return (self.folder / "starts").stat().st_size
