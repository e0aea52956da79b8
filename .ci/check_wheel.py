"""Build the wheel, check that it holds every source file, and use it from outside the checkout."""

import subprocess
import sys
import tempfile
import tomllib
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

PROGRAM = """
import sys

import stepkeeper
from stepkeeper import Coordinator, LooperThread, Run, stats

assert stepkeeper.__file__.startswith(sys.prefix), stepkeeper.__file__
with Coordinator() as coord:
    LooperThread.loop(coord, None, coord.request_stop, name="tick")
    coord.wait_for_stop()
stats.save(coord.stats.step_stats(), "stats.binpb")
[device] = stats.load("stats.binpb").dev_stats
assert [node.node_name for node in device.node_stats] == ["tick"], device
with Run("run") as run:
    for step in run.steps(3):
        run.log(loss=step)
"""


def source_files() -> set[str]:
    """The name in the wheel of each file in a source folder."""
    folders = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    names = set()
    for package, folder in folders.items():
        listing = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT / folder, text=True)
        files = [name for name in listing.split("\0") if (ROOT / folder / name).is_file()]
        names.update(f"{package.replace('.', '/')}/{name}" for name in files)
    return names


def main(scratch: Path) -> None:
    # By way of the source distribution, so that nothing left in the checkout can fill a gap.
    subprocess.run([sys.executable, "-m", "build", "--quiet", "--outdir", scratch, ROOT], check=True)
    [wheel] = scratch.glob("*.whl")
    sources = source_files()
    with zipfile.ZipFile(wheel) as archive:
        if missing := sources - set(archive.namelist()):
            sys.exit(f"{wheel.name} lacks: {', '.join(sorted(missing))}")

    venv.create(scratch / "venv")
    python = scratch / "venv/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python, "--disable-pip-version-check"]
    subprocess.run([*pip, "install", "-q", "--no-compile", wheel], check=True)
    subprocess.run([python, "-I", "-c", PROGRAM], cwd=scratch, check=True, timeout=120)
    subprocess.run([scratch / "venv/bin/stepkeeper", "report", "run"], cwd=scratch, check=True, timeout=120)
    print(f"{wheel.name} holds all {len(sources)} source files, and runs")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder).resolve())
