"""Numbers that loading changes in the user's dataset or collate function. A resume by index loads nothing."""

from collections.abc import Mapping
from typing import Any

from stepkeeper._base import is_user_module

_NUMBERS = {int, float}


class Counters:
    """Made when a pass begins, from a loader's parts by their paths."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._parts = parts
        self._at_start = {path: dict(vars(part)) for path, part in parts.items() if _may_count(part)}

    def changed(self) -> list[tuple[str, str]]:
        """Each as the path of a part, and the name of its attribute."""
        found = []
        for path, then in list(self._at_start.items()):
            now = dict(vars(self._parts[path]))
            rebound = [name for name in now if now[name] is not then.get(name)]
            if all({type(now[name]), type(then.get(name))} <= _NUMBERS for name in rebound):
                found += [(path, name) for name in rebound if now[name] != then[name]]
            else:
                # Its numbers keep track of a cache, whose old contents must not be kept alive here.
                del self._at_start[path]
        return found


def _may_count(part: Any) -> bool:
    """What is iterated over, such as a sampler, is run again by a resume."""
    kind = type(part)
    return is_user_module(kind.__module__) and hasattr(part, "__dict__") and not hasattr(kind, "__iter__")
