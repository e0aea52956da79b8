"""Going over a loop's variables: which to track when it starts, and at times which of them it has changed."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from stepkeeper._data import DataPosition, Streams, is_generator
from stepkeeper._loop._caller import UNBOUND, Flow, Part, Site, Use, Uses, is_open

from ._coverage import coverage_of, names_behind
from ._findings import Finding, Findings, Remedy
from ._tracked import Role, Tracked, is_saved_unasked, is_worth_watching
from ._variables import Variables


class Review:
    def __init__(
        self,
        state: Mapping[str, Any],
        variables: Variables,
        findings: Findings,
        position: DataPosition,
        streams: Streams,
    ) -> None:
        self._state, self._variables, self._findings = state, variables, findings
        self._position, self._streams = position, streams
        self._covered: dict[Hashable, str] = {}

    def read(self, site: Site, jobs: Iterable[Any], is_pass: bool) -> tuple[Uses, list[Tracked]]:
        """Track the variables of a loop that is about to start. A pass is a loop inside `run.epochs`."""
        if not is_pass:
            self._covered = self._coverage()
        uses = self._flow(site).through_loop(site, jobs)
        later = self._flow(site).after_loop(site).by_identity
        own_scope, tracked = self._variables.scopes.of_frame(site.frame), []
        for identity, use in uses.by_identity.items():
            use.is_read_after = identity in later and later[identity].is_read_first
            is_local = use.variable.scope is own_scope and use.variable.owner is None
            if role := self._role(use, is_local, uses.has_pass):
                tracked.append(self._track(use, role, site, is_pass, uses))
        return uses, tracked

    def names_read_above(self, uses: Uses) -> set[str]:
        if any(value is self._state for value in uses.read_above):
            return set(self._state)
        followed = {each.follows for each in self._variables if each.follows and _is_used_above(each.use)}
        return uses.keys_above | followed | names_behind(uses.read_above, self._covered)

    def names_feeding(self, use: Use) -> set[str]:
        """Those of the state that its value is worked out from."""
        sources: set[Use] = set()
        pending = [use]
        while pending:
            found = pending.pop().sources - sources
            sources |= found
            pending += found
        return names_behind((each.variable.get() for each in sources), self._covered) - {""}

    def judge(self, may_wait: bool) -> None:
        """Save what holds arrays from now on, and name the rest. A GPU is read only if it `may_wait`."""
        for tracked in self._variables:
            key, name = tracked.variable.key, tracked.variable.name
            is_settled = tracked.is_saved or (tracked.follows is not None and tracked.use.is_bound)
            if self._findings.is_ignored(name):
                tracked.is_saved = tracked.is_asked
            elif is_settled:
                self._findings.withdraw(key)
            elif tracked.is_open and (value := tracked.variable.get()) is not UNBOUND:
                self._judge(tracked, value, may_wait)

    def save_arrays(self) -> None:
        """The part of `judge` that the source alone decides, for before the first step."""
        for tracked in self._variables:
            is_state = tracked.role is Role.CARRIED or tracked.is_changing
            if is_state and tracked.is_open and not (tracked.is_saved or tracked.follows or tracked.is_named):
                is_wanted = not self._findings.is_ignored(tracked.variable.name)
                tracked.is_saved = is_wanted and tracked.can_be_saved_unasked(tracked.variable.get())

    def _judge(self, tracked: Tracked, value: Any, may_wait: bool) -> None:
        key = tracked.variable.key
        if tracked.role is Role.CARRIED:
            is_mirrored = self._variables.entry_holding(tracked, value) is not None and tracked.is_mirrored
            is_state = True
        else:
            is_mirrored = False
            is_state = tracked.role is Role.WATCHED and self._is_changed(tracked, value, may_wait)
        if not is_state:
            self._findings.withdraw(key)
        elif is_mirrored or tracked.can_be_saved_unasked(value):
            tracked.is_saved = True
            self._findings.withdraw(key)
        elif owner := self._owner_to_pickle(tracked):
            tracked.is_named = True
            self._findings.add(owner.key, Finding(owner.name, tracked.place, Remedy.PICKLE))
        else:
            tracked.is_named = True
            self._findings.add(key, tracked.finding(value))

    def _is_changed(self, tracked: Tracked, value: Any, may_wait: bool) -> bool:
        if id(value) in self._covered or is_open(value, self._covered) or self._is_of_loader(tracked, value):
            return False
        tracked.is_changing = tracked.is_changing or tracked.has_changed(value, self._covered, may_wait)
        return tracked.is_changing

    def _is_of_loader(self, tracked: Tracked, value: Any) -> bool:
        """The place in the data is saved with all that the training loader keeps."""
        if (loader := self._position.loader) is None:
            return tracked.use.read_in == {Part.LOADER} and not tracked.use.is_changed
        if is_generator(value):
            return tracked.use.read_in == {Part.LOADER} and any(
                value is each for each in loader.all_generators.values()
            )
        variable = tracked.variable
        holders = [
            variable._replace(path=variable.path[:end]).get() for end in range(1, len(variable.path) + 1)
        ]
        is_part = any(
            holder is part for holder in holders for part in loader.parts.values() if loader.may_draw
        )
        return is_part and not tracked.use.is_changed

    def _owner_to_pickle(self, tracked: Tracked) -> Any:
        """The user's own replay buffer or environment is named whole, and a trainer's attributes singly."""
        owner = tracked.variable.owner
        value = owner.get() if owner else None
        if owner is None or tracked.is_of_pass or tracked.use.is_clock or owner.path[-1] == "self":
            return None
        is_store = hasattr(type(value), "sample") or (
            hasattr(type(value), "step") and hasattr(type(value), "reset")
        )
        return owner if is_store and not names_behind([value], self._covered) - {""} else None

    def _coverage(self) -> dict[Hashable, str]:
        streams = {id(each): "" for each in self._streams.generators().values()}
        return {id(self._state): "", **streams, **coverage_of(self._state)}  # type: ignore[dict-item]

    def _flow(self, site: Site) -> Flow:
        return Flow(self._variables.scopes, site.frame, self._state, self._covered)

    def _role(self, use: Use, is_local: bool, has_pass: bool) -> Role | None:
        value = use.variable.get()
        if not use.is_bound:
            is_watched = use.is_read_first and id(value) not in self._covered and is_worth_watching(value)
            return Role.WATCHED if is_watched else None
        # One with no value yet is read only if an earlier pass has bound it, so giving it back does no harm.
        if use.is_read_first and value is not UNBOUND:
            return Role.CARRIED
        if use.is_read_first or use.is_read_after or not is_local:
            return Role.LEFTOVER
        if (
            has_pass
            and use.bound_in == {Part.ABOVE}
            and use.read_in - {Part.ABOVE}
            and self.names_feeding(use)
        ):
            return Role.DERIVED
        is_listed = any(value is each for each in self._state.values()) or self._variables.find(use.variable)
        return Role.LISTED if is_listed else None

    def _track(self, use: Use, role: Role, site: Site, is_pass: bool, uses: Uses) -> Tracked:
        variables, value = self._variables, use.variable.get()
        tracked = variables.find(use.variable) or Tracked(use.variable, role, use, is_of_pass=is_pass)
        is_outer = is_pass and tracked.is_open and tracked.place
        if not is_outer or (role.value > tracked.role.value and role is not Role.WATCHED):
            tracked.role, tracked.place = role, site.place
            tracked.is_saved = (
                tracked.is_asked or tracked.variable.key in variables.pending or role is Role.LEFTOVER
            )
        if not is_outer:
            tracked.use = use
        tracked.is_open = True
        variables.tracked[tracked.variable.key] = tracked
        if use.is_bound and tracked.follows is None and not is_outer:
            variables.follow_if_listed(tracked)
        if tracked.variable.path[-1] in uses.assigned_keys or tracked.follows in uses.assigned_keys:
            tracked.follows, tracked.is_mirrored = None, True
        if role is Role.WATCHED and not is_outer:
            tracked.is_saved = tracked.is_saved or is_saved_unasked(value)
            tracked.is_changing = tracked.will_change(value)
        return tracked

    def note_baselines(self, tracked: Iterable[Tracked]) -> None:
        """Once the variables are restored."""
        for each in tracked:
            if each.role is Role.WATCHED and not each.has_baseline and not each.is_saved:
                each.note_baseline(each.variable.get(), self._covered)


def _is_used_above(use: Use) -> bool:
    return bool((use.read_in | use.bound_in) - {Part.REST})
