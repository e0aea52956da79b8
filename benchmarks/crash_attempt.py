"""One attempt at a job of bench_crashes.py. It tells a socket when each step begins and ends."""

import json
import logging
import os
import signal
import socket
import sys
import time
import warnings
from pathlib import Path

from trainers import CONTENDERS, Job, Model, digest, plain_loop

BARE = "a bare loop"
RAISE = signal.SIGUSR2  # has the step under way raise an error


def attempt(name: str, job: list, step_secs: float, folder: str, address: str) -> None:
    """Each step is padded to `step_secs`, as by a wait for a GPU, so that its noise hides nothing."""
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    events, began, faults = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM), [0.0], []

    def tell(event: str, value: object = None) -> None:
        events.sendto(json.dumps([event, value, os.getpid(), time.monotonic()]).encode(), address)

    def begin_step() -> None:
        began[0] = time.monotonic()
        tell("began")

    def end_step(step: int) -> None:
        time.sleep(max(began[0] + step_secs - time.monotonic(), 0))
        if faults:
            tell("raised")
            raise RuntimeError("a step has failed")
        tell("ended", step)

    signal.signal(RAISE, lambda signum, frame: faults.append(signum))
    Model.on_forward = staticmethod(begin_step)
    train = plain_loop if name == BARE else CONTENDERS[name].train
    tell("weights", digest(train(Job(*job), Path(folder), end_step)))


if __name__ == "__main__":
    attempt(*json.loads(sys.argv[1]))
