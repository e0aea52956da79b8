"""An error that is caught around a loop which calls `end_step`."""

import contextlib

import pytest
from cli_support import status_of

from stepkeeper import Checkpointer, Run


def train(run, state, error):
    for step in range(10):
        state["begun"] += 1
        try:
            int("a step may catch its own errors")
        except ValueError:
            if step == 5:
                raise error from None
        state["ended"] += 1
        run.end_step()


def with_try(run, state):
    try:
        train(run, state, ZeroDivisionError)
    except ZeroDivisionError:
        print("giving up")


def with_suppress(run, state):
    with contextlib.suppress(ZeroDivisionError):
        train(run, state, ZeroDivisionError)


def saved_by(folder, program):
    state = {"begun": 0, "ended": 0}
    with Run(folder, state, save_every_steps=2) as run:
        program(run, state)
    return Checkpointer(folder / "checkpoints").restore(state), state["begun"], state["ended"]


@pytest.mark.parametrize("program", [with_try, with_suppress])
def test_half_a_step_is_not_saved(tmp_path, program):
    assert saved_by(tmp_path, program) == (4, 4, 4)
    assert "ZeroDivisionError" in str(status_of(tmp_path))


def test_the_end_of_an_iterator_is_no_error_and_neither_is_one_that_training_has_gone_on_from(tmp_path):
    def program(run, state):
        batches = iter([1, 1, 0, 1])
        try:
            while True:
                try:
                    state["begun"] += 1 // next(batches)
                    run.end_step()
                except ZeroDivisionError:
                    continue
        except StopIteration, OSError:
            pass

    assert saved_by(tmp_path, program) == (3, 3, 0)
