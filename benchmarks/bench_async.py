"""Stopping 10,000 LooperTasks, against a bare anyio Event that wakes as many tasks."""

import gc
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from functools import partial

import anyio
from harness import finish, interleave, report

from stepkeeper import Coordinator, LooperTask

TASKS = 10_000


async def time_to_end(tasks: list[Callable[[], Awaitable[object]]], stop: Callable[[], None]) -> float:
    threads = threading.active_count()
    async with anyio.create_task_group() as group:
        for task in tasks:
            group.start_soon(task)
        await anyio.wait_all_tasks_blocked()
        if threading.active_count() > threads:
            sys.exit("waiting tasks started threads")
        gc.collect()
        start = time.perf_counter()
        stop()
    return time.perf_counter() - start


async def stop_loopers() -> float:
    coord = Coordinator()
    return await time_to_end([LooperTask(coord, 3600, int).run for _ in range(TASKS)], coord.request_stop)


async def set_event() -> float:
    event = anyio.Event()
    return await time_to_end([event.wait] * TASKS, event.set)


def main() -> None:
    for backend in ("asyncio", "trio"):
        run = partial(anyio.run, backend=backend)
        times = interleave({"ours": partial(run, stop_loopers), "bare": partial(run, set_event)}, 7)
        report(f"stopping {TASKS:,} tasks on {backend}", times["ours"], "anyio.Event", times["bare"], 2)
    finish()


if __name__ == "__main__":
    main()
