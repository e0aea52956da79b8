"""What befalls the programs of these tests, from inside their steps."""

import gc
import os
import signal
import time

from cli_support import command, until

from stepkeeper._loop import RunContext


def befall(mishap):
    if mishap == "error":
        raise ZeroDivisionError
    if mishap == "slow":
        time.sleep(0.3)
    elif mishap == "save":
        command(mishap, "run")
        until(lambda: any(each.requests for each in gc.get_objects() if type(each) is RunContext))
    elif mishap:
        os.kill(os.getpid(), getattr(signal, mishap))


def note(name, value):
    with open(f"{name}.txt", "a") as file:
        print(value, file=file)
