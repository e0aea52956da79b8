"""Which of a program's imports are done ahead, and whether they hold for a later attempt.

An attempt that finds a library imported already shows nothing of the variables that it would have been
imported under. So its variables are compared with the first attempt's when it enters a run.
"""

from collections.abc import Container, Mapping
from typing import Any

from stepkeeper._run import digest_of_environment

# ("import", name, changes to the environment, sys.path, the seeded random streams),
# or ("watch", file).
Message = tuple[Any, ...]


class ImportPlan:
    def __init__(self, environment: Mapping[str, str], unstable: Container[str]) -> None:
        """The program starts with `environment`. The `unstable` variables have differed between attempts."""
        self._environment, self._unstable = environment, unstable
        self.messages: list[Message] = []
        self._known: set[Message] = set()
        self._is_complete = False  # a later import might depend on one that cannot be done ahead
        self.on_entry: dict[str, int] | None = None

    @property
    def imports(self) -> list[Message]:
        return [message for message in self.messages if message[0] == "import"]

    def add(self, message: Message) -> bool:
        """Return whether it is new, and part of the plan."""
        if message[:2] in self._known:
            return False
        if message[0] == "import":
            self._is_complete = self._is_complete or not self._can_be_checked(message)
            if self._is_complete:
                return False
        self._known.add(message[:2])
        self.messages.append(message)
        return True

    def end(self) -> None:
        self._is_complete = True

    def end_before(self, name: str) -> None:
        at = [message[:2] for message in self.messages].index(("import", name))
        self.messages[at:] = [message for message in self.messages[at:] if message[0] != "import"]
        self.end()

    def note_entry(self, environment: dict[str, int]) -> None:
        """Of an attempt that has done all its imports itself."""
        self.on_entry = environment

    def differences(self, environment: dict[str, int]) -> set[str]:
        """The variables that an import may have read, and that this attempt has set otherwise."""
        first = self.on_entry or {}
        set_before = {name for _, _, changes, *_ in self.imports for name in changes}
        changed = {
            name for name in {*set_before, *self._environment} if environment.get(name) != first.get(name)
        }
        return changed | (environment.keys() - first.keys())

    def _can_be_checked(self, message: Message) -> bool:
        _, _, changes, *_ = message
        if any(name in self._unstable for name in changes):
            return False
        changed = {**self._environment, **changes}
        environment = {name: value for name, value in changed.items() if value is not None}
        return self.on_entry is None or digest_of_environment(environment) == self.on_entry
