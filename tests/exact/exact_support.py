"""Running a program in this process, as if it were started and stopped again and again."""

import contextlib
import logging
import os
import re
import runpy
import signal
import sys
import traceback
from unittest import mock

from stepkeeper import Preempted, Run
from stepkeeper._cli.check import Check, Outcome

_ROUTINE = r"stepkeeper: (resumed \S+ at step \d+(; it has finished.*)?|at step .*|.* as it was saved.*)"


class Warnings(logging.Handler):
    """Those that speak of exactness."""

    def __init__(self):
        super().__init__(logging.WARNING)
        self.said = []

    def emit(self, record):
        text = record.getMessage()
        if not re.fullmatch(_ROUTINE, text):
            self.said.append(text)

    def __enter__(self):
        logging.getLogger("stepkeeper").addHandler(self)
        return self.said

    def __exit__(self, *error):
        logging.getLogger("stepkeeper").removeHandler(self)


class Stopper:
    """Not a function, which would be read as a part of the program's loop."""

    def __init__(self, run, is_due):
        self.run, self.is_due = run, is_due

    def __call__(self, step):
        if self.is_due(self.run):
            signal.raise_signal(signal.SIGTERM)


def stopping(is_due):
    """Every Run in the block gets SIGTERM at the boundaries for which `is_due(run)` holds."""
    begin = Run._driver_for_loop

    def begin_loop(run):
        if "stop" not in run._training.boundary.jobs.users:
            run.every(Stopper(run, is_due), steps=1, epochs=1, name="stop")
        return begin(run)

    return mock.patch.object(Run, "_driver_for_loop", begin_loop)


def through_stops(train, every=1, most=50):
    """Call `train()` until it returns, with a stop at every so many boundaries."""
    crossed = iter(range(1, 10**9))
    with stopping(lambda run: next(crossed) % every == 0):
        for _ in range(most):
            with contextlib.suppress(Preempted):
                return train()
    raise AssertionError("it makes no progress")


def run_script(script, directory):
    if "accelerate.state" in sys.modules:  # it keeps one state for the whole process
        sys.modules["accelerate.state"].AcceleratorState._reset_state(True)
        sys.modules["accelerate.state"].GradientState._reset_state()
    with mock.patch.object(sys, "argv", [str(script), str(directory)]):
        return runpy.run_path(str(script), run_name="__main__")["result"]


def check_script(script, scratch, steps=12):
    """The verdict of `stepkeeper check`, without the time that seven new processes take."""

    def program(variables):
        try:
            with mock.patch.dict(os.environ, variables):
                run_script(script, scratch / "real")
        except SystemExit as ending:
            return Outcome(ending.code, "")
        except Exception:
            return Outcome(1, traceback.format_exc())
        return Outcome(0, "")

    scratch.mkdir()
    return Check(program, steps, scratch, say=lambda line: None).verdict()
