"""Send a signal to a busy coordinator at a random instant: it must end, tidily, with the right status."""

import argparse
import itertools
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

PROGRAM = """
import logging, os, signal, sys, threading
from stepkeeper import Coordinator, LooperTask, LooperThread

mode, handlers = sys.argv[1], sys.argv[2] == "handlers"
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
logging.disable()
sys.setswitchinterval(2e-4)

begun = []

class Marks:
    def start_loop(self):
        os.write(1, b"(")
        begun.append(None)

    def stop_loop(self):
        os.write(1, b")")

class Thread(Marks, LooperThread):
    pass

class Task(Marks, LooperTask):
    pass

def churn():
    with Coordinator() as inner:
        if mode == "nested":
            inner.stop_on_signals()
        (looper := Thread(inner, 0.001)).start()  # kept, so that it is freed on this thread
        inner.wait_for_stop(1e-4)

async def serve(coord):
    async with anyio.create_task_group() as group:
        group.start_soon(Task(coord, None).run)
        group.start_soon(Task(coord, 0.001, coord.stats.summary).run)
        while not handlers and len(begun) < 5:
            await anyio.sleep(0)  # or trio could raise the Ctrl-C in the middle of a mark
        os.write(2, b"ready\\n")
        await coord.join_async()

with Coordinator() as coord:
    if handlers:
        coord.stop_on_signals()
    Thread(coord, None).start()
    Thread(coord, 0.001, coord.stats.summary).start()
    Thread(coord, 600).start()
    coord.on_stop(int)
    if mode in ("asyncio", "trio"):
        import anyio

        anyio.run(serve, coord, backend=mode)
    else:
        os.write(2, b"ready\\n")
        if mode == "join":
            coord.join()
        while not coord.wait_for_stop(1e-5):
            with coord.stats.span("churn"):
                churn()
"""
CASES = list(itertools.product(["churn", "nested", "join", "asyncio", "trio"], ["handlers", "no handlers"]))
SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1]


def run_once(number: int, seed: int) -> str | None:
    """What went wrong in one run, if anything did."""
    rng = random.Random(f"{seed} {number}")
    mode, handlers = CASES[number % len(CASES)]
    signum = signal.SIGINT if handlers == "no handlers" else rng.choice(SIGNALS)
    command = [sys.executable, "-X", "faulthandler", "-c", PROGRAM, mode, handlers]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        first_line = process.stderr.readline()
        time.sleep(rng.uniform(0, 0.05))
        process.send_signal(signum)
        try:
            marks, stderr = process.communicate(timeout=30)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGABRT)  # prints every thread's stack
            marks, stderr = process.communicate()
    expected = -signum if signum == signal.SIGINT else 128 + signum
    unfinished = marks.count("(") - marks.count(")")
    if process.returncode == expected and not unfinished and "stepkeeper:" not in stderr:
        return None
    return (
        f"run {number} ({mode}, {handlers}, {signum.name}): status {process.returncode}, "
        f"{unfinished} loopers cut off\n{first_line}{stderr}"
    )


def failures(runs: int, seed: int, at_once: int = 2) -> list[str]:
    found = []
    with ThreadPoolExecutor(at_once) as pool:
        for failure in filter(None, pool.map(run_once, range(runs), [seed] * runs)):
            print(failure, flush=True)
            found.append(failure)
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=6, help="more than there are cores widens the races")
    options = parser.parse_args()
    found = failures(options.runs, options.seed, options.at_once)
    print(f"{len(found)} of {options.runs} runs failed")
    sys.exit(bool(found))
