"""Eager random ops that are given a `seed=`. Each counts its draws where nothing can read or set the count.

They all ask `get_seed` for their seeds, so that is wrapped while a run is open.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import random_seed

from stepkeeper._base import is_user_module

_MOST_SEEDS = 1000  # a program may use a new one in each step

_plain_get_seed = random_seed.get_seed
_of_open_runs: list[SeededDraws] = []  # the innermost is the last


class _Draw(NamedTuple):
    step: int
    seeding: object  # stands for the last `tf.random.set_seed`, which starts every count over


class SeededDraws:
    """A `HiddenState` with nothing to save. It finds the functions that draw with one seed in two steps."""

    def __init__(self, step: Callable[[], int]) -> None:
        self._step = step
        self._first: dict[str, _Draw] = {}  # by the seed
        self.functions: list[str] = []
        _of_open_runs.append(self)
        random_seed.get_seed = _get_seed

    def note(self, function: str, seed: str) -> None:
        draw = _Draw(self._step(), getattr(context.context(), "_rng", None))
        first = self._first.setdefault(seed, draw)
        if first.seeding is not draw.seeding:
            self._first[seed] = draw
        elif first.step != draw.step and function not in self.functions:
            self.functions.append(function)
        if len(self._first) > _MOST_SEEDS:
            del self._first[next(iter(self._first))]

    def begin_training(self, zeroes_gradients: bool) -> None:
        pass

    def get(self) -> None:
        return None

    def template(self) -> None:
        return None

    def set(self, state: None) -> None:
        pass

    def close(self) -> None:
        _of_open_runs.remove(self)
        if not _of_open_runs:
            random_seed.get_seed = _plain_get_seed


def functions_with_seeded_draws() -> list[str]:
    return _of_open_runs[-1].functions if _of_open_runs else []


def _get_seed(op_seed: Any) -> Any:
    caller = sys._getframe(1)
    # tf.data asks too, for a stream that each pass starts anew.
    is_op = caller.f_globals.get("__name__", "").startswith("tensorflow.python.ops.")
    if op_seed is not None and is_op and tf.executing_eagerly():
        for draws in _of_open_runs[-1:]:
            draws.note(_users_function(caller), repr(op_seed))
    return _plain_get_seed(op_seed)


def _users_function(frame: FrameType) -> str:
    """The name of the one that `frame` works for."""
    while frame.f_back and not is_user_module(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return frame.f_code.co_name
