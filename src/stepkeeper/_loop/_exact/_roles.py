"""Which variables of a loop to track, going by its source."""

import inspect
import re
from collections.abc import Iterable, Mapping
from typing import Any

from stepkeeper._frameworks import adapters
from stepkeeper._loop._caller import UNBOUND, Flow, Site, Use, Uses, asks_for_step

from ._coverage import Coverage
from ._tracked import Role, Tracked, is_saved_unasked, is_worth_watching
from ._variables import Variables

# Stands for `run.step` among the names that a variable is derived from. No name of a state can be it.
STEP = "stepkeeper"
_MOST_HOOKS = 200
_SEEDS_ALL = frozenset({"set_seed", "seed_everything", "set_random_seed"})
_DRAWS = re.compile(
    r"(manual_)?seed|rand(n|int|perm|om|range)?(_like)?|shuffle|permutation|choice"
    r"|(standard_)?normal_?|uniform_?|multinomial|bernoulli_?|(kaiming|xavier|trunc)_(normal|uniform)_"
)


class Roles:
    def __init__(self, state: Mapping[str, Any], variables: Variables, coverage: Coverage) -> None:
        self._state, self._variables, self._coverage = state, variables, coverage
        self._handled_keys: set[str] = set()  # the names of the state that the open loops read or assign

    def read(self, site: Site, jobs: Iterable[Any], is_pass: bool) -> tuple[Uses, list[Tracked]]:
        """Track the variables of a loop that is about to start. A pass is a loop inside `run.epochs`."""
        uses = self._flow(site).through_loop([*jobs, *self._coverage.hooks[:_MOST_HOOKS]])
        before = self._flow(site).before_loop()
        self._handled_keys = uses.read_keys | uses.assigned_keys | (self._handled_keys if is_pass else set())
        after = self._flow(site).after_loop().by_identity
        own_scope, tracked = self._variables.scopes.of_frame(site.frame), []
        for identity, use in uses.by_identity.items():
            use.is_read_after = identity in after and after[identity].is_read_first
            is_local = use.variable.scope is own_scope and use.variable.owner is None
            if role := self._role(use, is_local, uses):
                tracked.append(self._track(use, role, site, is_pass, uses))
        for identity, use in before.by_identity.items():
            if use.is_bound and (identity in uses.by_identity or identity in after):
                tracked += self._track_made_before(use, site, is_pass, before, identity in uses.by_identity)
        return uses, tracked

    def draws_before(self, site: Site) -> list[str]:
        """The calls in the block, ahead of the loop at `site`, whose names say that they draw or seed."""
        before = self._flow(site).before_loop()
        if asks_for_step(site.frame) or "fork_rng" in before.attributes:
            return []
        libraries = {each.library for each in adapters() if each.global_generators()}
        found = set()
        for name, variable in before.called:
            owner = variable.get()
            is_global = inspect.ismodule(owner) and owner.__name__.partition(".")[0] in libraries
            if name in _SEEDS_ALL or (_DRAWS.fullmatch(name) and (is_global or id(owner) in self._coverage)):
                found.add(name)
        return sorted(found)

    def names_read_above(self, uses: Uses, depth: int) -> set[str]:
        """Those of the state that the code above the batch loop reaches through `depth` attributes."""
        if any(value is self._state for value in uses.read_above):
            return set(self._state)
        followed = {each.follows for each in self._variables if each.follows and each.use.is_used_above}
        return uses.keys_above | followed | self._coverage.names_behind(uses.read_above, depth)

    def _flow(self, site: Site) -> Flow:
        return Flow(self._variables.scopes, site, self._state, self._coverage)

    def _role(self, use: Use, is_local: bool, uses: Uses) -> Role | None:
        value = use.variable.get()
        if use.is_handle and "remove" not in uses.attributes:  # or else it tells that the hook has been there
            return None
        if not use.is_bound:
            is_scratch = use.is_only_overwritten and type(value) is dict
            is_watched = use.is_read_first and id(value) not in self._coverage and is_worth_watching(value)
            return Role.WATCHED if is_watched and not is_scratch else None
        if use.ends_as_it_began and not self._variables.find(use.variable):
            return None
        # One with no value yet is read only if an earlier pass has bound it, so giving it back does no harm.
        if use.is_read_first and value is not UNBOUND:
            return Role.CARRIED
        if uses.has_pass and uses.feeds_pass(use) and not use.is_read_first and self._feeding(use, uses):
            return Role.DERIVED
        if use.is_read_first or use.is_read_after or use.is_read_unseen or not is_local:
            return Role.LEFTOVER
        is_listed = any(value is each for each in self._state.values()) or self._variables.find(use.variable)
        return Role.LISTED if is_listed else None

    def _feeding(self, use: Use, uses: Uses) -> set[str]:
        """The names in the state, and the keys of the variables, that its value is worked out from."""
        sources = use.all_sources()
        names = self._coverage.names_behind(each.variable.get() for each in sources)
        names |= {each.key for each in sources if each.key} | ({STEP} if uses.step in sources else set())
        for each in sources:
            known = self._variables.find(each.variable)
            is_moving = each.is_read_first and (each.is_bound or each.is_changed)
            if is_moving or (known and known.role >= Role.WATCHED):
                names |= {(known and known.follows) or each.variable.key}
        return names

    def _track(self, use: Use, role: Role, site: Site, is_pass: bool, uses: Uses) -> Tracked:
        variables, value = self._variables, use.variable.get()
        tracked = variables.find(use.variable) or Tracked(use.variable, role, use)
        is_outer = is_pass and tracked.is_open and tracked.is_in_loop
        # What the loop over epochs knows stands, unless it took a variable of the pass for a mere result.
        if is_outer and (tracked.role >= min(role, Role.WATCHED) or tracked.follows):
            return tracked
        tracked.role, tracked.place, tracked.use, tracked.is_open = role, site.place, use, True
        tracked.is_of_pass = is_pass and not (is_outer and role is Role.LEFTOVER)
        tracked.note_first_value(value)
        variables.add(tracked)
        tracked.is_saved = tracked.is_asked or variables.was_saved(tracked) or role is Role.LEFTOVER
        if role is Role.DERIVED:
            tracked.derived_from = self._feeding(use, uses)
        if role is Role.WATCHED:
            tracked.is_saved = tracked.is_saved or is_saved_unasked(value)
        variables.settle_following(tracked, self._handled_keys)
        return tracked

    def _track_made_before(
        self, use: Use, site: Site, is_pass: bool, before: Uses, is_used: bool
    ) -> list[Tracked]:
        """The code before a loop runs again on a resume, by when the state has moved on."""
        known, value = self._variables.find(use.variable), use.variable.get()
        if id(value) in self._coverage or not (feeding := self._feeding(use, before)):
            return []
        if not is_pass:
            if known and known.role is Role.WATCHED and use.is_copy and is_used:
                known.is_saved = True  # a teacher or an anchor, frozen at that moment
            return []
        if known and known.is_in_loop and (known.is_saved or not known.is_of_pass):
            return []
        tracked = known or Tracked(use.variable, Role.DERIVED, use, site.place, is_of_pass=True)
        tracked.derived_from, tracked.is_open = feeding, True
        self._variables.add(tracked)
        return [tracked]
