"""Running a program in this process, as if it were started and stopped again and again."""

import contextlib
import functools
import gc
import logging
import operator
import os
import re
import runpy
import signal
import sys
import traceback
from unittest import mock

from stepkeeper import Preempted, Run
from stepkeeper._cli.check import Check, Outcome

_ROUTINE = r"stepkeeper: (resumed \S+ at step \d+(; it has finished.*)?|at step .*|nothing to do: .*)"


def freeze_heap():
    """Entering a run searches the heap for loaders, so keep the libraries and earlier tests out of it."""
    gc.collect()
    gc.freeze()


class Warnings(logging.Handler):
    """Those that speak of exactness."""

    def __init__(self, routine=_ROUTINE):
        super().__init__(logging.WARNING)
        self.said, self._routine = [], routine

    def emit(self, record):
        text = record.getMessage()
        if not re.fullmatch(self._routine, text):
            self.said.append(text)

    def __enter__(self):
        logging.getLogger("stepkeeper").addHandler(self)
        return self.said

    def __exit__(self, *error):
        logging.getLogger("stepkeeper").removeHandler(self)


def stopping(is_due):
    """Every Run in the block gets SIGTERM at the boundaries for which `is_due(run)` holds."""
    begin = Run._driver_for_loop

    def begin_loop(run):
        if "stop" not in run._training.boundary.jobs.users:
            # Behind operator.call, it is not read as a part of the program's loop.
            job = functools.partial(
                operator.call, lambda step: is_due(run) and signal.raise_signal(signal.SIGTERM)
            )
            run.every(job, steps=1, epochs=1, name="stop")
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


def assert_exact(tmp_path, train, strides=(1, 5)):
    """`train(directory)` gives the same with stops as without, and nothing is said. Returns that."""
    with Warnings() as said:
        unbroken = train(tmp_path / "unbroken")
        for every in strides:
            assert through_stops(functools.partial(train, tmp_path / f"every-{every}"), every) == unbroken
    assert said == [], said
    return unbroken


def warning_of(train, directory):
    with Warnings() as said:
        train(directory)
    assert len(said) == 1, said
    return said[0]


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
