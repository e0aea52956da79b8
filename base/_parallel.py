"""Spreading copies, hashes and file transfers over the cores. All of them release the GIL."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from stepkeeper._base._threads import Thread, is_alive, wait_out

T = TypeVar("T")
R = TypeVar("R")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_parallel(function: Callable[[T], R], items: Sequence[T], threads: int = min(CORES, 8)) -> list[R]:
    """`function` of each item, computed by the caller and a few short-lived threads.

    Not a ThreadPoolExecutor, which refuses work once the interpreter begins to exit: the last
    checkpoint may be written just then.
    """
    results: list[Any] = [None] * len(items)
    errors: list[BaseException] = []
    indices = iter(range(len(items)))

    def work() -> None:
        try:
            for index in indices:
                if not errors:
                    results[index] = function(items[index])
        except BaseException as error:
            errors.append(error)

    helpers = [Thread(work, name="stepkeeper-io") for _ in range(min(threads, len(items)) - 1)]
    try:
        with contextlib.suppress(RuntimeError):  # no more threads to be had: the caller does the rest
            for helper in helpers:
                helper.start()
        work()
        _wait_for(helpers)
    except BaseException as error:  # Ctrl-C. No helper may go on writing into memory that is used again.
        errors.append(error)
        _wait_for(helpers)
    if errors:
        raise min(errors, key=lambda error: isinstance(error, Exception))
    return results


def _wait_for(helpers: list[Thread]) -> None:
    for helper in filter(is_alive, helpers):
        wait_out(helper)
