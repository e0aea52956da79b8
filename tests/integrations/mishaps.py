"""What befalls the programs of these tests, from inside their steps."""

import os
import signal
import time

from cli_support import command


def befall(mishap):
    if mishap == "error":
        raise ZeroDivisionError
    if mishap == "slow":
        time.sleep(0.3)
    elif mishap in ("save", "stop"):
        command(mishap, "run")
        time.sleep(0.7)  # the run looks for requests twice a second
    elif mishap:
        os.kill(os.getpid(), getattr(signal, mishap))


def note(name, value):
    with open(f"{name}.txt", "a") as file:
        print(value, file=file)
