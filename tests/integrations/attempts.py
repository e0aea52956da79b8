"""Starts of one program, each a real process. They are forked, so that its libraries are imported once."""

import contextlib
import gc
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from crash_support import ENVIRONMENT
from offline_support import offline_variables


class Ended(NamedTuple):
    status: int
    output: str


@contextlib.contextmanager
def starter(script, home, **variables):
    """Gives `start(folder, **options)`, which calls the script's `main(**options)` there, and waits."""
    command = [sys.executable, __file__, Path(__file__).with_name(script)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=ENVIRONMENT | offline_variables(home) | variables, **pipes) as server:

        def start(folder, **options):
            print(json.dumps([str(folder), options]), file=server.stdin, flush=True)
            return Ended(int(server.stdout.readline()), Path(folder, "output.txt").read_text())

        yield start
        server.kill()


def _serve(script):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # a library may print as it is imported
    main = runpy.run_path(script)["main"]
    gc.freeze()  # or each attempt would spend seconds collecting the libraries at its exit
    for line in sys.stdin:
        folder, options = json.loads(line)
        if (child := os.fork()) == 0:
            os.chdir(folder)
            output = os.open("output.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0), os.dup2(output, 1), os.dup2(output, 2)
            return main(**options)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=answers, flush=True)
    return None


if __name__ == "__main__":
    _serve(sys.argv[1])
