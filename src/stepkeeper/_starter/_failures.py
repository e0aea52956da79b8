"""In the program, when an error has ended its main code."""

import os
import sys
import threading
import time
import traceback

# Python waits for ever for a thread that is not a daemon, such as a prefetcher whose queue is full.
THREADS_SECS = 10.0


def is_from_debugger(error: BaseException) -> bool:
    """As when pdb is told to quit."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals.get("__name__") in ("pdb", "bdb")


def outrun_stuck_threads() -> None:
    """The program cannot be started again until it has ended."""

    def watch() -> None:
        time.sleep(THREADS_SECS)
        others = (each for each in threading.enumerate() if each is not threading.main_thread())
        if names := [each.name for each in others if not each.daemon]:
            try:
                sys.stdout.flush()
                print(f"stepkeeper: exiting while threads still run: {', '.join(names)}", file=sys.stderr)
            finally:
                os._exit(1)

    threading.Thread(target=watch, name="stepkeeper-exit", daemon=True).start()
