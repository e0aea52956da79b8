"""The figures that miss their targets, each with a limit that guards what has been reached.

A limit leaves room for the noise of a shared machine. docs/performance.md says where the time goes.
"""

import fnmatch

LIMITS = {}


def limit_for(figure: str) -> float | None:
    return next((limit for pattern, limit in LIMITS.items() if fnmatch.fnmatch(figure, pattern)), None)
