"""Judging tracked variables by their values: each is saved unasked, or named, or is not state."""

from collections.abc import Container, Hashable
from typing import Any

from stepkeeper._base import is_user_module
from stepkeeper._data import DataPosition, is_generator
from stepkeeper._frameworks import stateful
from stepkeeper._loop._caller import UNBOUND, Part, is_open
from stepkeeper.checkpoint import Pickled, is_simulation, is_storable

from ._coverage import Coverage
from ._findings import Finding, Findings, Remedy
from ._tracked import Role, Tracked, holds_arrays, is_worth_watching
from ._variables import Variables


class Review:
    def __init__(
        self, variables: Variables, findings: Findings, coverage: Coverage, position: DataPosition
    ) -> None:
        self._variables, self._findings = variables, findings
        self._coverage, self._position = coverage, position
        self._accounted_for: Container[Hashable] = coverage
        self.may_save_unasked = True  # not in a loop of the program's own, which a resume never enters

    def accounted_for(self) -> Container[Hashable]:
        """The state's objects, the attributes that are tracked, and objects whose every attribute is."""
        found = []
        for each in self._variables:
            if (each.is_open or each.is_asked) and (owner := each.variable.owner):
                holder = owner.get()
                found.append(holder if is_open(holder, ()) else each.variable.get())
        return self._coverage.with_ids(map(id, found))

    def judge(self, may_wait: bool) -> None:
        """Save what holds arrays from now on, and name the rest. A GPU is read only if it `may_wait`."""
        self._accounted_for = self.accounted_for()
        for tracked in self._variables:
            if self._findings.is_ignored(tracked.variable.name):
                tracked.is_saved, tracked.follows = tracked.is_asked, None
            elif tracked.is_open and (value := tracked.variable.get()) is not UNBOUND:
                self._findings.withdraw(tracked.variable.key)
                if finding := self._judge(tracked, value, may_wait):
                    tracked.is_named = True
                    self._findings.add(*finding)
                elif tracked.is_saved or tracked.is_following:
                    self._judge_graph(tracked, value)
        for path, name in self._position.passes.counters():
            self._judge_counter(path, name)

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
            if self._is_saved_by_another(tracked):
                return None
            if not (tracked.role is Role.CARRIED or self._is_changed(tracked, value, may_wait)):
                return None
            if self.may_save_unasked and tracked.can_be_saved_unasked(value):
                tracked.is_saved = True
                return None
        can_be_listed = tracked.variable.scope in self._variables.entering_scopes
        return self._finding_of_owner(tracked) or (
            tracked.variable.key,
            tracked.finding(value, can_be_listed),
        )

    def _judge_graph(self, tracked: Tracked, value: Any) -> None:
        if not tracked.keeps_graph:
            return tracked.watch_graph(value)
        fault = "keeps an autograd graph from step to step, which a resume would cut. Span it with one step"
        line = "run.batches(loader, group=n)"
        finding = Finding(tracked.variable.name, tracked.place, Remedy.OTHER, f"{fault}, as in", line)
        self._findings.add(f"graph of {tracked.variable.key}", finding)

    def _judge_counter(self, path: str, name: str) -> None:
        """Name the attribute `name` of the loader's part at `path`, as the program would spell it."""
        assert self._position.passes.loader
        parts = self._position.passes.loader.parts
        if any(each.variable.identity() == (id(parts[path]), name) for each in self._variables):
            return  # it is judged as a variable
        full_path = f"{path}.{name}"
        holders = {id(part): at for at, part in parts.items() if full_path.startswith(f"{at}.")}
        for tracked in self._variables:
            if tracked.is_open and (at := holders.get(id(tracked.variable.get()))):
                spelled = tracked.variable.name + full_path.removeprefix(at)
                return self._findings.add(full_path, Finding(spelled, tracked.place, Remedy.CARRY))
        fault = "changed by loading, and not saved. Name it in run.carry, by a variable that leads to it"
        self._findings.add(full_path, Finding(full_path, "run.batches", Remedy.OTHER, fault))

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
        if self._is_of_loader(tracked, value):
            return False
        tracked.is_changing = tracked.is_changing or tracked.has_changed(value, self._accounted_for, may_wait)
        return tracked.is_changing

    def _is_saved_by_another(self, tracked: Tracked) -> bool:
        """As the same object under another name, or inside a `Pickled` that is carried."""
        saved = [(each, each.value()) for each in self._variables if each.is_saved]
        in_place = {id(value) for each, value in saved if each.is_restored_in_place}
        pickled = {id(value.value) for _, value in saved if type(value) is Pickled}
        holders = [id(each.get()) for each in tracked.variable.with_owners()]
        return not pickled.isdisjoint(holders) or (tracked.role is Role.WATCHED and holders[-1] in in_place)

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

    def _finding_of_owner(self, tracked: Tracked) -> tuple[str, Finding] | None:
        """A replay buffer, an environment or a meter is named whole, and a trainer's attributes singly."""
        owner = tracked.variable.owner
        if owner is None or owner.path[-1] == "self" or not owner.scope.is_in_reach:
            return None
        value = owner.get()
        if not is_user_module(type(value).__module__) or self._coverage.names_behind([value]):
            return None
        is_store = hasattr(type(value), "sample") or is_simulation(value)
        if is_store and not tracked.is_of_pass:
            return owner.key, Finding(owner.name, tracked.place, Remedy.PICKLE)
        attributes = getattr(value, "__dict__", {}).values()
        is_meter = hasattr(value, "update") and all(map(is_storable, attributes))
        return (owner.key, Finding(owner.name, tracked.place, Remedy.CARRY)) if is_meter else None
