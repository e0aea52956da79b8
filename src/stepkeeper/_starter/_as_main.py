"""Running a script or a module in this process, as `python` itself would."""

import builtins
import os
import runpy
import sys
import zipfile
from importlib.machinery import SourceFileLoader
from types import TracebackType


def show_arguments(arguments: list[str]) -> None:
    """Set what a library may read while it is imported. `arguments` is what follows `python`."""
    flags = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv)]
    sys.orig_argv[:] = [*flags, *arguments]
    if not sys.flags.safe_path:
        del sys.path[0]
    if arguments[0] == "-m":
        sys.argv[:], folder = ["-m", *arguments[2:]], os.getcwd()
    else:
        sys.argv[:], folder = arguments, os.path.dirname(os.path.realpath(arguments[0]))
    if _is_archive(arguments[0]):
        sys.path.insert(0, _absolute(arguments[0]))
    elif not sys.flags.safe_path:
        sys.path.insert(0, folder)


def run_as_main(arguments: list[str]) -> None:
    # The module stays the same object, since multiprocessing has taken note of it.
    main = vars(sys.modules["__main__"])
    main.clear()
    main.update(__name__="__main__", __doc__=None, __package__=None, __spec__=None, __builtins__=builtins)
    try:
        if arguments[0] == "-m":
            runpy._run_module_as_main(arguments[1])  # type: ignore[attr-defined]
        elif _is_archive(arguments[0]):
            runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        else:
            path = _absolute(arguments[0])
            main.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
            with open(path, "rb") as script:
                code = compile(script.read(), path, "exec", dont_inherit=True)
            exec(code, main)
    except BaseException:
        _hide_own_frames()
        raise


def _is_archive(path: str) -> bool:
    return os.path.isdir(path) or (os.path.isfile(path) and zipfile.is_zipfile(path))


def _absolute(path: str) -> str:
    """As Python makes it, with any `..` left in."""
    return os.path.join(os.getcwd(), path)


def _hide_own_frames() -> None:
    """The error goes on to the interpreter, which knows the status for each kind."""
    show, own_folder = sys.excepthook, os.path.dirname(__file__)

    def show_trimmed(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        while trace and os.path.dirname(trace.tb_frame.f_code.co_filename) == own_folder:
            trace = trace.tb_next
        sys.excepthook = show
        show(kind, error.with_traceback(trace), trace)

    sys.excepthook = show_trimmed
