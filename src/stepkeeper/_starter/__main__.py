"""Run by its path, so that the package above it is not imported."""

import importlib.util
import os
import sys
from types import ModuleType


def _load_package() -> ModuleType:
    spec = importlib.util.spec_from_file_location(
        "stepkeeper_starter", os.path.join(os.path.dirname(__file__), "__init__.py")
    )
    assert spec
    assert spec.loader
    package = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return package


if __name__ == "__main__":
    _load_package().serve(int(sys.argv[1]), sys.argv[2:])
