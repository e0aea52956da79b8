"""A `then` that a kill cuts short, after a checkpoint has counted its job as done."""

import signal
import subprocess
import sys

import pytest
from exact_support import Warnings

from stepkeeper import Run

KILLED = """
import os, signal, sys, threading
from stepkeeper import Run

may_end = threading.Event()
with Run(sys.argv[1], {"w": 0}, save_every_steps=2) as run:
    run.every(lambda step: step, steps=4, name="export", then=lambda step: may_end.wait())
    for step in run.steps(10):
        if step == 5:
            if sys.argv[2] == "finished":
                may_end.set()
                run._training.boundary.jobs.users["export"].then.done.wait()
            run._training.saver.wait(None)
            run._training.recorder._journal.write_totals()
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("then", ["stuck", "finished"])
def test_the_resume_names_it_unless_it_had_finished(tmp_path, then):
    (script := tmp_path / "train.py").write_text(KILLED)
    assert subprocess.run([sys.executable, script, tmp_path / "run", then]).returncode == -signal.SIGKILL
    with Warnings() as said, Run(tmp_path / "run", {"w": 0}) as run:
        assert run.step == 4
    named = "stepkeeper: the `then` of job 'export' for step 4 was not seen to finish"
    assert [line[: len(named)] for line in said] == [named] * (then == "stuck")


def test_a_later_crash_does_not_raise_the_doubt_again(tmp_path):
    (script := tmp_path / "train.py").write_text(KILLED)
    subprocess.run([sys.executable, script, tmp_path / "run", "finished"])
    with pytest.raises(ZeroDivisionError), Run(tmp_path / "run", {"w": 0}):
        raise ZeroDivisionError
    with Warnings() as said, Run(tmp_path / "run", {"w": 0}) as run:
        assert run.step == 4
    assert said == []
