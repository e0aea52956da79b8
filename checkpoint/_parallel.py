"""Spreading copies, hashes and file transfers over the cores. All of them release the GIL."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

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

    helpers = []
    for _ in range(min(threads, len(items)) - 1):
        helper = threading.Thread(target=work, name="stepkeeper-io")
        try:
            helper.start()
        except RuntimeError:  # no more threads to be had: the caller does the rest
            break
        helpers.append(helper)
    work()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return results
