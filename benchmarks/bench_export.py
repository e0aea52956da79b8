"""`stepkeeper export` and `fork`, against reading the arrays with safetensors and writing them again."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import finish, interleave, report

from stepkeeper import Run

SHAPES = {"10 MB in 2,500 arrays": (2500, 1000), "1 GB in 10 arrays": (10, 25_000_000)}
PEER = """
import os, sys
from safetensors.numpy import load_file, save_file
save_file(load_file(sys.argv[1]), sys.argv[2])
os.fsync(os.open(sys.argv[2], os.O_RDONLY))
"""
# The peak of a process that is forked from this one would include this one's.
PEAK = """
import atexit
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
"""
OURS = "from stepkeeper._cli import main; main()"


def measure(source: str, *arguments: object) -> tuple[float, float]:
    """The seconds and the peak memory of a new process."""
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", PEAK + source, *map(str, arguments)])
    return time.perf_counter() - start, int(output.split()[-1]) * 1024


def compare(name: str, count: int, size: int, folder: Path) -> None:
    model = {f"layer{at}": np.frombuffer(os.urandom(4 * size), np.int32).copy() for at in range(count)}
    with Run(folder / "run", {"model": model}, progress=False) as run:
        list(run.steps(1))
    commands = {
        "ours": (OURS, "export", folder / "run", "-o", folder / "ours"),
        "peer": (PEER, folder / "run/checkpoints/step-1/model.safetensors", folder / "peer"),
    }
    secs = interleave({key: lambda each=each: measure(*each)[0] for key, each in commands.items()}, 3)
    report(f"export of {name}", secs["ours"], "load_file and save_file", secs["peer"], None)
    idle = measure(OURS, "inspect", folder / "run")[1]
    extra = measure(*commands["ours"])[1] - idle
    report(
        "  memory beyond `inspect`", extra, "the largest array", 4 * size, 1 if size > 10**7 else None, "B"
    )
    forked = measure(OURS, "fork", folder / "run", folder / "fork")[0]
    start = time.perf_counter()
    shutil.copytree(folder / "run", folder / "copy")
    os.sync()
    report(f"fork of {name}", forked, "a durable copy", time.perf_counter() - start, None)


if __name__ == "__main__":
    for label, shape in SHAPES.items():
        with tempfile.TemporaryDirectory() as scratch:
            compare(label, *shape, Path(scratch))
    finish()
