"""Telling the user's own code from that of the libraries that it uses."""

import functools
import pathlib
import site
import sys
import sysconfig

# The packages whose code has entered a run. They are the user's even if they are installed.
_adopters = {"__main__"}


def note_user_module(module: str) -> None:
    _adopters.add(module.partition(".")[0])


def is_user_module(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    if package == "stepkeeper" or package in sys.stdlib_module_names:
        return False
    if package in _adopters or module not in sys.modules:  # a file that was run by its path is not there
        return True
    file = getattr(sys.modules[module], "__dict__", {}).get("__file__")
    return isinstance(file, str) and not (file.startswith(_library_folders()) or _is_installed(package))


@functools.cache
def _library_folders() -> tuple[str, ...]:
    return sysconfig.get_path("purelib"), site.getusersitepackages(), *site.getsitepackages()


@functools.cache
def _is_installed(package: str) -> bool:
    """Into a folder of the user's choice, as `pip install --target` does."""
    folders = getattr(sys.modules.get(package), "__dict__", {}).get("__path__", ())
    return any(any(pathlib.Path(each).parent.glob("*.dist-info")) for each in folders)
