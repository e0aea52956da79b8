"""The driver's one way into this package: it tells of loops, epochs and passes as they begin and end."""

import contextlib
import itertools
from collections.abc import Collection, Hashable, Iterable, Iterator, MutableMapping
from types import FrameType
from typing import Any, NamedTuple, NotRequired, TypedDict

from stepkeeper._base import describe
from stepkeeper._data import DataPosition, Program, Streams
from stepkeeper._frameworks import adapters
from stepkeeper._loop._caller import (
    UNBOUND,
    Caller,
    Site,
    Uses,
    asks_for_step,
    frames_from,
    loop_around,
    objects_in_reach,
    read_caller,
)
from stepkeeper._loop._context import NEVER, RunContext
from stepkeeper.checkpoint import Snapshot, UnstorableError, objects_of

from ._attached import AttachedCode, Changes
from ._coverage import Coverage
from ._epoch_start import EpochStart, EpochStartState
from ._findings import Finding, Findings, Remedy
from ._fit import Fit
from ._hidden import Hidden, SavedHidden
from ._links import Link, Links
from ._review import Review
from ._roles import Roles
from ._set_up import SetUp
from ._tracked import Role, Tracked
from ._variables import SavedVariable, Variables

# The first warning waits for this many steps, so that it can name what they have changed.
FIRST_STEPS = 3


class UnlistedState(TypedDict):
    variables: dict[str, SavedVariable]
    hidden: SavedHidden
    epoch_start: EpochStartState
    attached: NotRequired[Changes]
    links: NotRequired[dict[str, list[Link]]]
    unsaved: list[str]  # what the warning has named


def saved_unlisted(saved: UnlistedState) -> list[str]:
    """What it holds, in the user's words."""
    names = [key.partition(": ")[2] for key, each in saved["variables"].items() if "value" in each]
    has_gradients = any(each.arrays for part, each in saved["hidden"].items() if part != "attributes")
    return [*names, "gradients that wait"] if has_gradients else names


class _Read(NamedTuple):
    """What is known of one `for` statement."""

    loop: Any
    uses: Uses | None
    tracked: list[Tracked]
    depths: list[int]  # how far up the stack its frames are
    read_above: Collection[str] = ()  # the names of the state that the code above its batch loop reads,
    changeable_above: Collection[str] = ()  # and those that it could change through them


class Unlisted:
    def __init__(
        self,
        context: RunContext,
        state: MutableMapping[str, Any],
        position: DataPosition,
        streams: Streams,
        entering: FrameType,
    ) -> None:
        """Made before the state is restored."""
        self._counters, self._state, self._position = context.counters, state, position
        self.findings, self.fit = Findings(context.leads), Fit(state, context.leads)
        self.variables = Variables(state, self.fit, entering)
        self.variables.on_unstorable.subscribe(self._note_unstorable)
        self._streams, self._coverage = streams, Coverage()
        self._roles = Roles(state, self.variables, self._coverage)
        self._review = Review(self.variables, self.findings, self._coverage, position)
        self._epoch_start = EpochStart(state, self.variables)
        self._resumed: UnlistedState | None = None  # until training is back where it was
        self._passes: dict[Hashable, _Read] = {}
        self._outer: _Read | None = None
        self._old: dict[int, type] = {}
        self._has_looped = False
        self._first_step = self._left_at_step = 0
        self._stale: list[Tracked] = []
        self.due_step = NEVER  # of the next look at the variables
        self._prepare_ranks(entering)

    def begin(self, resumed: UnlistedState | None) -> None:
        """The state is restored."""
        counters, self._resumed = self._counters, resumed
        self.hidden = Hidden(self._state, lambda: counters.step)
        self._attached = AttachedCode(self._state, resumed.get("attached", {}) if resumed else {})
        self._entered_at_step = counters.step
        if resumed:
            if self._position.is_mid_epoch:
                self._epoch_start.saved = resumed["epoch_start"]
            self.variables.relink_entries(resumed.get("links", {}))
            self.variables.resume(resumed["variables"])
            self._restore_hidden()
        self._set_up = SetUp(self._state)

    def carry(self, frame: FrameType, names: Iterable[str]) -> None:
        for name in names:
            self.variables.carry(frame, name, self._outer is None, bool(self._outer and self._outer.uses))

    def begin_loop(self, puller: FrameType | None, kind: str, jobs: Iterable[Any]) -> None:
        """An outermost loop starts."""
        self._epoch_start.put_back()
        self._survey()
        self._outer = read = self._read(puller, kind, jobs)
        self._old = {id(each): type(each) for each in objects_in_reach(puller)}
        self._prepare_ranks(puller)  # for a model that is wrapped inside the block
        self._note_flaws_of_ranks(puller)
        if not self._has_looped:
            self._note_set_up(puller)
            self._note_flaws()
            self.fit.begin_training()
            self.hidden.begin_training(read.uses.zeroes_gradients if read.uses else True)
        self.variables.restore_for_loop(is_first=not self._has_looped)
        self._restore_hidden()
        self._has_looped = True
        self._begin_watching(read.tracked)

    def begin_own_loop(self, caller: FrameType, jobs: Iterable[Any]) -> None:
        """`caller` has ended its first step with `end_step`. If it stands in a loop, that is read too."""
        self._review.may_save_unasked = False
        self._note_flaws()
        self._note_flaws_of_ranks(caller)
        with self._reading():
            if (site := loop_around(caller)) is None:
                return self.variables.follow_unread()
            self._survey()
            self._note_early_draws(site)
            _, tracked = self._roles.read(site, jobs, is_pass=False)
            for each in tracked:
                each.is_saved = each.is_asked
            self._begin_watching(tracked)

    def begin_inner_loop(self, puller: FrameType | None, kind: str) -> None:
        frames = list(frames_from(puller))
        key = tuple((frame.f_code, frame.f_lasti) for frame in frames[:4])
        if key not in self._passes:
            self._passes[key] = self._read(puller, kind, ())
        read = self._passes[key]
        for depth in read.depths:
            self.variables.scopes.of_frame(frames[depth])
        for tracked in read.tracked:
            if tracked.is_following and tracked.is_of_pass:
                tracked.last = tracked.variable.get()
            tracked.is_open = True
        if watched := [each for each in read.tracked if each.is_of_pass and each.role is Role.WATCHED]:
            accounted_for = self._review.accounted_for()
            for tracked in watched:
                tracked.note_baseline(accounted_for)
        self._epoch_start.save_derived()

    def note_leaving(self) -> None:
        """A `for` statement lets go of a loop, which a variable may keep open until its function returns."""
        self.variables.note_last_values()
        if not self.variables.out_of_reach():
            self._left_at_step = self._counters.step

    def end_loop(self, is_outermost: bool) -> None:
        self.variables.note_last_values()
        if is_outermost and self._counters.step > self._left_at_step + 1:
            self._stale = self.variables.out_of_reach()
        if is_outermost:
            self.look(may_wait=False)
            self._outer, self._passes, self._old, self.due_step = None, {}, {}, NEVER
        for tracked in self.variables:
            if tracked.is_in_loop and (is_outermost or tracked.is_of_pass):
                tracked.is_open = False

    def begin_epoch(self) -> None:
        outer = self._outer
        is_known = outer is not None and outer.uses is not None and outer.uses.has_pass
        if self._position.is_mid_epoch:
            self._epoch_start.go_back(outer.changeable_above if outer and is_known else self._state)
        elif outer and is_known:
            self._review.save_arrays()
            self.variables.update_state()
            self._epoch_start.copy(outer.read_above)

    @contextlib.contextmanager
    def resuming_pass(self) -> Iterator[None]:
        """Around the opening of the loader in an epoch that is resumed."""
        self._epoch_start.go_forward(is_loader_open=False)
        try:
            yield
        finally:
            self._epoch_start.go_forward(is_loader_open=True)
            self._restore_hidden()
        if not self._position.is_mid_epoch:
            self.note_caught_up()

    def end_epoch(self) -> None:
        self._epoch_start.end()
        for tracked in self.variables:
            if tracked.is_of_pass and not tracked.is_open and not tracked.is_asked:
                tracked.last = UNBOUND

    def note_loop_is_past(self) -> None:
        """The outermost loop that has just begun had ended before the checkpoint."""
        if self._resumed:
            self._epoch_start.hold(self._state)

    def note_caught_up(self) -> None:
        self._resumed = None
        self._attached.note_caught_up()
        if lost := [
            name for name in self.variables.forget_checkpoint() if not self.findings.is_ignored(name)
        ]:
            self.findings.say(f"the resume is not exact: the loop no longer has the saved variables {lost}")

    def program(self) -> Program:
        uses, old = self._outer.uses if self._outer else None, self._old
        return Program(
            lambda value: old.get(id(value)) is type(value), bool(uses and "set_epoch" in uses.attributes)
        )

    def at_boundary(self) -> None:
        self.variables.update_state()
        if (step := self._counters.step) >= self.due_step:
            self.due_step = step + max(step - self._first_step, 1)
            self.look(may_wait=True)

    def look(self, may_wait: bool) -> None:
        with self._reading():
            self._review.judge(may_wait)
            for flaw in self._position.passes.flaws():
                self.findings.add(flaw, Finding("loader", "run.batches", Remedy.OTHER, flaw))
            for name, flaw in (each for adapter in adapters() for each in adapter.flaws()):
                self.findings.add(f"function {name}", Finding(name, "its definition", Remedy.OTHER, flaw))
            if self._counters.step > self._entered_at_step:
                self._attached.tell_of_lost(self.findings)
        self.findings.tell()

    def saved(self) -> UnlistedState:
        """Also brings the state up to date with the variables that it follows."""
        self.variables.update_state()
        hidden = self.hidden.saved()
        for name in self.hidden.attributes.unstorable:
            fault = "changed by training, and cannot be stored. Add it to the state in stepkeeper.Pickled"
            self.findings.add(name, Finding(name, "the state", Remedy.OTHER, fault))
        for each in self._stale:
            fault = (
                "lost when its function returned. Put enumerate, or the like, in the `for` statement itself"
            )
            self.findings.add(each.variable.key, Finding(each.variable.name, each.place, Remedy.OTHER, fault))
        self.look(may_wait=False)
        links = Links(self._state)
        variables = self.variables.saved(links)
        self.findings.tell()
        named = [each.name for each in self.findings.standing().values() if each.remedy is not Remedy.IGNORE]
        return UnlistedState(
            variables=variables,
            hidden=hidden,
            epoch_start=self._epoch_start.saved,
            attached=self._attached.saved(),
            links=links.within_state(),
            unsaved=named,
        )

    def values_that_carry(self) -> dict[str, Any]:
        """Those of the variables that the next steps depend on, whether they are saved or not."""
        with self._reading():
            self._review.judge(may_wait=True)
        values = {}
        for each in self.variables:
            name = each.variable.name
            matters = each.is_asked or each.role is Role.CARRIED or each.is_named or each.is_saved
            if matters and each.role >= Role.WATCHED and each.is_open and not self.findings.is_ignored(name):
                values[name] = each.variable.get()
        return values

    def note_snapshot(self, snapshot: Snapshot) -> None:
        self.fit.check(snapshot)

    def close(self) -> None:
        for part in (self.hidden, self.variables, self._epoch_start, self.fit):
            part.close()
        del self._attached, self._review, self._roles, self._state, self._streams
        self._outer = self._resumed = None
        self._passes, self._stale = {}, []

    def _survey(self) -> None:
        with self._reading():
            self._coverage.survey(self._state, self._streams.generators().values())

    def _begin_watching(self, tracked: list[Tracked]) -> None:
        self._survey()  # a restore may have replaced some of it
        accounted_for = self._review.accounted_for()
        for each in tracked:
            each.note_baseline(accounted_for)
        self._first_step = self._counters.step
        self.due_step = self._first_step + FIRST_STEPS

    def _read(self, puller: FrameType | None, kind: str, jobs: Iterable[Any]) -> _Read:
        frames, read = list(frames_from(puller)), _Read(None, None, [], [])
        with self._reading():
            caller = read_caller(puller, kind, self._outer.loop if self._outer else None)
            self._note_wrappers(caller)
            self.findings.run_names |= {site.place: site.run_name for site in caller.sites}
            for site in caller.sites:
                uses, tracked = self._roles.read(site, jobs, is_pass=self._outer is not None)
                if read.uses is None:
                    above = [
                        self._roles.names_read_above(uses, depth) for depth in (2, 6) if kind == "epochs"
                    ]
                    read = _Read(site.loop, uses, [], [], *above)
                read.tracked.extend(tracked)
                read.depths.append(frames.index(site.frame))
                uses.read_above.clear()  # the loop may go on to drop these values
        return read

    def _note_set_up(self, puller: FrameType | None) -> None:
        with self._reading():
            names = self._set_up.overwritten(self._state)
            for name in names if names and not asks_for_step(puller) else ():
                fault = (
                    "written to before the loop, and so on a resume too. Do that above the block, or under"
                )
                self.findings.add(
                    name, Finding(name, "the block's start", Remedy.OTHER, fault, "if run.step == 0:")
                )

    def _note_early_draws(self, site: Site) -> None:
        """With `end_step`, the random state is restored on entering, and not as the first step begins."""
        if calls := self._roles.draws_before(site):
            fault = "called inside the block before the loop, so it shifts the restored random state"
            finding = Finding(", ".join(calls), site.place, Remedy.OTHER, f"{fault}. Move it above the block")
            self.findings.add("early draws", finding)

    def _note_unstorable(self, tracked: Tracked, error: UnstorableError) -> None:
        finding = Finding(tracked.variable.name, "run.carry", Remedy.OTHER, f"left out, since {error}")
        self.findings.add(f"value of {tracked.variable.key}", finding)

    def _prepare_ranks(self, frame: FrameType | None) -> None:
        for adapter in adapters():
            adapter.prepare_ranks(self._programs_objects(frame))

    def _note_flaws_of_ranks(self, frame: FrameType | None) -> None:
        for adapter in adapters():
            for name, flaw in adapter.flaws_of_ranks(self._programs_objects(frame)):
                self.findings.add(name, Finding(name, "the loop's start", Remedy.OTHER, flaw))

    def _programs_objects(self, frame: FrameType | None) -> Iterator[Any]:
        return itertools.chain(self._state.values(), objects_in_reach(frame))

    def _note_flaws(self) -> None:
        for name, value in objects_of(self._state).items():
            for flaw in filter(None, (adapter.flaw_of(value) for adapter in adapters())):
                self.findings.add(name, Finding(name, "the state", Remedy.OTHER, flaw))

    def _note_wrappers(self, caller: Caller) -> None:
        for each in caller.wrappers:
            finding = Finding(each.name, each.place, Remedy.OTHER, f"{each.fault}. Write", each.remedy)
            self.findings.add(f"{each.name} at {each.place}", finding)
        if caller.unreadable:
            self._note_unreadable(caller.unreadable)

    def _note_unreadable(self, why: str) -> None:
        self.variables.follow_unread()
        advice = "Put what it keeps between steps in the state, or name it in run.carry"
        self.findings.say(f"the loop's variables are neither saved nor checked, since {why}. {advice}")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """Code or an object that cannot be read must not end the run."""
        try:
            yield
        except Exception as error:
            self._note_unreadable(f"reading it failed with {describe(error):.300}")

    def _restore_hidden(self) -> None:
        if self._resumed:
            self.hidden.restore(self._resumed["hidden"])
            self.variables.relink_entries(self._resumed.get("links", {}))
