"""The process that each attempt is forked from. It runs none of the program, only its libraries' imports."""

import atexit
import contextlib
import gc
import os
import signal
import sys

from ._as_main import run_as_main, show_arguments
from ._channel import Channel
from ._failures import is_from_debugger, outrun_stuck_threads
from ._preloading import Preloader, fork
from ._processes import FORWARDED_SIGNALS, die_with_parent
from ._recording import ImportRecorder
from ._warden import fork_program


def serve(descriptor: int, arguments: list[str]) -> None:
    """Returns only in the process of a program, once that has ended."""
    die_with_parent()
    show_arguments(arguments)
    preloader, is_module = Preloader(), arguments[0] == "-m"
    if not is_module:
        preloader.watch(arguments[0])
    warden, imports = map(Channel, _wait_to_be_forked(Channel(descriptor), preloader))
    fork_program(warden)
    atexit.register(gc.unfreeze)  # nanobind, as in triton, would report all that is frozen as leaked
    main_package = arguments[1].partition(".")[0] if is_module else None
    sys.meta_path.insert(0, ImportRecorder(imports, preloader.environment, main_package))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, FORWARDED_SIGNALS)
    try:
        run_as_main(arguments)
    except BaseException as error:
        if is_from_debugger(error):
            imports.send("quit")
        elif isinstance(error, Exception):
            outrun_stuck_threads()
        raise


def _wait_to_be_forked(launcher: Channel, preloader: Preloader) -> list[int]:
    """Returns only in a child, with the descriptors that the launcher sent for it."""
    while True:
        message, descriptors = launcher.receive_with_descriptors()
        match message:
            case "import", name, changes, path, seeded:
                if flaw := preloader.load(name, changes, path, seeded):
                    launcher.send(("unfit", name, flaw))
                    os._exit(0)
            case "watch", file:
                preloader.watch(file)
            case "start":
                if edited := preloader.edited_file():
                    launcher.send(("edited", edited))
                    os._exit(0)
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(-1, os.WNOHANG)  # the last warden
                gc.freeze()  # a collection would copy every page that has an object
                if fork() == 0:
                    launcher.close()
                    return descriptors
                for descriptor in descriptors:
                    os.close(descriptor)
            case _:
                os._exit(0)
