"""Telling a library, which may be imported ahead, from the program's own code, which never is."""

import contextlib
import functools
import glob
import os
import sys
from collections.abc import Container, Mapping
from typing import Any

_INSTALL_FOLDERS = ("/site-packages/", "/dist-packages/")


def is_library(module: Mapping[str, Any], own_packages: Container[str | None]) -> bool:
    """`module` is its namespace."""
    package, file = str(module.get("__name__")).partition(".")[0], str(module.get("__file__"))
    if package in own_packages:
        return False
    if package == "stepkeeper" or package in sys.stdlib_module_names:
        return True
    folders = [file[: file.rindex(each) + len(each)] for each in _INSTALL_FOLDERS if each in file]
    return bool(folders) and package not in _installed_from_source(folders[0])


@functools.cache
def _installed_from_source(folder: str) -> set[str]:
    """The packages that came from a local folder, as by `pip install .`. So did conda's, on its builders."""
    packages: set[str] = set()
    for origin in glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "direct_url.json")):
        with contextlib.suppress(OSError):
            if b'"dir_info"' in _beside(origin, "direct_url.json") and b"conda" not in _beside(
                origin, "INSTALLER"
            ):
                paths = os.fsdecode(_beside(origin, "RECORD")).splitlines()
                packages |= {path.partition("/")[0].partition(".")[0] for path in paths}
    return packages


def _beside(file: str, name: str) -> bytes:
    with open(os.path.join(os.path.dirname(file), name), "rb") as opened:
        return opened.read()
