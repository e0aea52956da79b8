"""Judging tracked variables by their values: each is saved unasked, or named, or is not state."""

from typing import Any

from stepkeeper._data import DataPosition, is_generator
from stepkeeper._frameworks import stateful
from stepkeeper._loop._caller import UNBOUND, Part, is_open
from stepkeeper.checkpoint import is_simulation, is_storable

from ._coverage import Coverage
from ._findings import Finding, Findings, Remedy
from ._tracked import Role, Tracked, holds_arrays, is_worth_watching
from ._variables import Variables


class Review:
    def __init__(
        self, variables: Variables, findings: Findings, coverage: Coverage, position: DataPosition
    ) -> None:
        self._variables, self._findings, self._coverage, self._position = (
            variables,
            findings,
            coverage,
            position,
        )
        self.may_save_unasked = True  # not in a loop of the program's own, which a resume never enters

    def judge(self, may_wait: bool) -> None:
        """Save what holds arrays from now on, and name the rest. A GPU is read only if it `may_wait`."""
        for tracked in self._variables:
            if self._findings.is_ignored(tracked.variable.name):
                tracked.is_saved, tracked.follows = tracked.is_asked, None
            elif tracked.is_open and (value := tracked.variable.get()) is not UNBOUND:
                self._findings.withdraw(tracked.variable.key)
                if finding := self._judge(tracked, value, may_wait):
                    tracked.is_named = True
                    self._findings.add(*finding)

    def save_arrays(self) -> None:
        """The part of `judge` that the source alone decides, for before the first step."""
        for tracked in self._variables:
            is_state = tracked.is_open and (tracked.role is Role.CARRIED or tracked.is_changing)
            is_settled = tracked.is_saved or tracked.follows or tracked.is_named
            if is_state and not is_settled and not self._findings.is_ignored(tracked.variable.name):
                tracked.is_saved = tracked.can_be_saved_unasked(tracked.variable.get())

    def _judge(self, tracked: Tracked, value: Any, may_wait: bool) -> tuple[str, Finding] | None:
        if tracked.is_following:
            return None
        if tracked.is_saved and not self._cannot_come_back(tracked, value):
            return None
        if not tracked.is_saved:
            if not (tracked.role is Role.CARRIED or self._is_changed(tracked, value, may_wait)):
                return None
            if self.may_save_unasked and tracked.can_be_saved_unasked(value):
                tracked.is_saved = True
                return None
        if owner := self._owner_to_pickle(tracked):
            return owner.key, Finding(owner.name, tracked.place, Remedy.PICKLE)
        return tracked.variable.key, tracked.finding(value)

    def _cannot_come_back(self, tracked: Tracked, value: Any) -> bool:
        """Of an object that the loop makes and keeps, which a restart would not have to restore into."""
        use = tracked.use
        is_needed = tracked.is_asked or use.is_read_first or (use.is_bound and not use.is_always_bound)
        if tracked.role is Role.DERIVED:
            called = [source for each in use.sources if callable(source := each.variable.get())]
            is_output = any(id(each) in self._coverage for each in called)
            return is_output and is_worth_watching(value) and not is_storable(value)
        if not (is_needed or use.is_read_after) or id(value) in self._coverage:
            return False
        if stateful(value):
            return not tracked.had_object and (is_needed or tracked.role is Role.LEFTOVER)
        is_kept = use.is_read_first or holds_arrays(getattr(value, "__dict__", None))
        return (
            tracked.role is Role.LEFTOVER and is_kept and is_worth_watching(value) and not is_storable(value)
        )

    def _is_changed(self, tracked: Tracked, value: Any, may_wait: bool) -> bool:
        if tracked.role is not Role.WATCHED or id(value) in self._coverage or is_open(value, self._coverage):
            return False
        if self._is_of_loader(tracked, value) or self._is_saved_by_another(tracked, value):
            return False
        tracked.is_changing = tracked.is_changing or tracked.has_changed(value, self._coverage, may_wait)
        return tracked.is_changing

    def _is_saved_by_another(self, tracked: Tracked, value: Any) -> bool:
        others = (each for each in self._variables if each.is_saved and not each.use.is_assigned)
        return any(each is not tracked and each.value() is value for each in others)

    def _is_of_loader(self, tracked: Tracked, value: Any) -> bool:
        """The place in the data is saved with all that the training loader keeps."""
        use, variable = tracked.use, tracked.variable
        if (loader := self._position.passes.loader) is None:
            return use.read_in == {Part.LOADER} and not use.is_changed
        if is_generator(value):
            is_found = any(value is each for each in loader.all_generators.values())
            return is_found and use.read_in == {Part.LOADER}
        holders = {id(each.get()) for each in variable.with_owners()}
        return (
            loader.may_draw
            and not use.is_changed
            and any(id(part) in holders for part in loader.parts.values())
        )

    def _owner_to_pickle(self, tracked: Tracked) -> Any:
        """The user's own replay buffer or environment is named whole, and a trainer's attributes singly."""
        owner = tracked.variable.owner
        if owner is None or tracked.is_of_pass or tracked.use.is_clock or owner.path[-1] == "self":
            return None
        is_store = hasattr(type(value := owner.get()), "sample") or is_simulation(value)
        return owner if is_store and not self._coverage.names_behind([value]) else None
