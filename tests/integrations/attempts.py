"""Starts of one program, each a real process."""

import json
import runpy
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from crash_support import ENVIRONMENT
from warm_support import WarmProcess


class Ended(NamedTuple):
    status: int
    output: str


def starter(script, template):
    """Gives `start(folder, **options)`, which calls the script's `main(**options)` there, and waits."""

    def start(folder, **options):
        arguments = [__file__, Path(__file__).with_name(script), json.dumps(options)]
        with open(log := Path(folder, "output.txt"), "w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = WarmProcess(template, arguments, cwd=folder, env=ENVIRONMENT, **streams)
        try:
            return Ended(process.wait(), log.read_text())
        finally:
            process.kill()

    return start


if __name__ == "__main__":
    runpy.run_path(sys.argv[1])["main"](**json.loads(sys.argv[2]))
