"""Which metrics to show first, where there is no room for all."""

import re
from collections import Counter
from collections.abc import Collection

# Up to this many names stay in the order in which they were logged.
_FEW = 12

_NUMBER_OR_LAST_PART = re.compile(r"[0-9]+|(?<=/)[^/]*$")


def by_importance(names: Collection[str], best_name: str | None = None) -> list[str]:
    """The `keep_best` metric and the losses, then names that stand alone, then those of each layer."""
    if len(names) <= _FEW:
        return list(names)
    families = {name: _NUMBER_OR_LAST_PART.sub("#", name) for name in names}
    sizes = Counter(families.values())

    def rank(name: str) -> tuple[bool, bool, int]:
        return name != best_name, not name.lower().endswith("loss"), sizes[families[name]]

    return sorted(names, key=rank)
