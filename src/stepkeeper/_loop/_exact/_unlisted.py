"""The driver's one way into this package: it tells of loops, epochs and passes as they begin and end."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator, MutableMapping
from types import FrameType
from typing import Any, NamedTuple, TypedDict

from stepkeeper._base import cpython, describe, is_user_module, log
from stepkeeper._data import DataPosition, Streams
from stepkeeper._loop._caller import UNBOUND, Caller, Uses, frames_from, read_caller
from stepkeeper._loop._context import NEVER, RunContext
from stepkeeper.checkpoint import Entry, Frozen, Snapshot

from ._epoch_start import EpochStart, EpochStartState
from ._findings import Finding, Findings, Remedy
from ._fit import Fit
from ._hidden import Hidden
from ._review import Review
from ._tracked import Role, Tracked
from ._variables import SavedVariable, Variables

# The first warning waits for this many steps, so that it can name what they have changed.
FIRST_STEPS = 3


class UnlistedState(TypedDict):
    variables: dict[str, SavedVariable]
    hidden: Entry | Frozen
    epoch_start: EpochStartState
    unsaved: list[str]  # what the warning has named


class _Read(NamedTuple):
    """What is known of one `for` statement."""

    loop: Any
    uses: Uses | None
    tracked: list[Tracked]
    depths: list[int]  # how far up the stack its frames are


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
        self._review = Review(state, self.variables, self.findings, position, streams)
        self._epoch_start = EpochStart(state, self.variables)
        self._resumed: UnlistedState | None = None  # until training is back where it was
        self._passes: dict[Hashable, _Read] = {}
        self._outer: _Read | None = None
        self._read_above: set[str] = set()
        self._old: dict[int, type] = {}
        self._speaks = context.leads
        self._has_looped = self._has_said_unreadable = False
        self._first_step = 0
        self.due_step = NEVER  # of the next look at the variables

    def begin(self, resumed: UnlistedState | None) -> None:
        """The state is restored."""
        counters, self._resumed = self._counters, resumed
        self.hidden = Hidden(self._state, lambda: counters.step)
        if resumed:
            self.variables.resume(resumed["variables"])
            self._restore_hidden()

    def carry(self, frame: FrameType, names: Iterable[str]) -> None:
        for name in names:
            self.variables.carry(frame, name, restores=self._outer is None)

    def begin_loop(self, puller: FrameType | None, kind: str, jobs: Iterable[Any]) -> None:
        """An outermost loop starts."""
        self._outer = read = self._read(puller, kind, jobs)
        self._old = self._objects_in_reach(puller)
        with self._reading():
            self._read_above = self._review.names_read_above(read.uses) if read.uses else set()
        _forget_values(read)
        if not self._has_looped:
            self.hidden.begin_training(read.uses.zeroes_gradients if read.uses else True)
        self.variables.restore_for_loop(is_first=not self._has_looped)
        self._restore_hidden()
        self._review.note_baselines(read.tracked)
        self._has_looped, self._first_step = True, self._counters.step
        self.due_step = self._first_step + FIRST_STEPS

    def begin_inner_loop(self, puller: FrameType | None, kind: str) -> None:
        frames = list(frames_from(puller))
        key = tuple((frame.f_code, frame.f_lasti) for frame in frames[:4])
        if key not in self._passes:
            self._passes[key] = self._read(puller, kind, ())
            _forget_values(self._passes[key])
        read = self._passes[key]
        for depth in read.depths:
            self.variables.scopes.of_frame(frames[depth])
        for tracked in read.tracked:
            tracked.is_open = True
            self.variables.tracked[tracked.variable.key] = tracked
        self._review.note_baselines(read.tracked)

    def note_leaving(self) -> None:
        """A `for` statement lets go of a loop, which a variable may keep open until its function returns."""
        self.variables.note_last_values()

    def end_loop(self, is_outermost: bool) -> None:
        self.variables.note_last_values()
        if is_outermost:
            self.look(may_wait=False)
            self._outer, self._passes, self._old, self.due_step = None, {}, {}, NEVER
        for tracked in self.variables:
            if tracked.place and (is_outermost or tracked.is_of_pass):
                tracked.is_open = False

    def begin_epoch(self) -> None:
        uses = self._outer.uses if self._outer else None
        is_known = uses is not None and uses.has_pass
        if self._position.is_mid_epoch:
            saved = self._resumed["epoch_start"] if self._resumed else self._epoch_start.saved
            self._epoch_start.go_back(saved, may_change_state=bool(self._read_above) or not is_known)
        elif is_known:
            self._review.save_arrays()
            self.variables.update_state()
            self._epoch_start.copy(self._read_above, lambda tracked: self._review.names_feeding(tracked.use))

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

    def note_caught_up(self) -> None:
        self._resumed = None
        self.variables.forget_checkpoint()

    def is_old(self, value: Any) -> bool:
        """Whether it was there before the outermost loop began."""
        return self._old.get(id(value)) is type(value)

    def at_boundary(self) -> None:
        self.variables.update_state()
        if (step := self._counters.step) >= self.due_step:
            self.due_step = step + max(step - self._first_step, 1)
            self.look(may_wait=True)

    def look(self, may_wait: bool) -> None:
        with self._reading():
            self._review.judge(may_wait)
        self._position.warn_if_different()
        self.findings.tell()

    def saved(self) -> UnlistedState:
        """Also brings the state up to date with the variables that it follows."""
        if not self._has_looped:
            self.variables.follow_unread()
        self.variables.update_state()
        self.look(may_wait=False)
        is_ahead = self._resumed is not None and self._position.is_mid_epoch
        named = [each.name for each in self.findings.standing().values() if each.remedy is not Remedy.IGNORE]
        return UnlistedState(
            variables=self.variables.saved(),
            hidden=self.hidden.saved(),
            epoch_start=self._resumed["epoch_start"]
            if self._resumed and is_ahead
            else self._epoch_start.saved,
            unsaved=named,
        )

    def values_that_carry(self) -> dict[str, Any]:
        """Those of the variables that the next steps depend on, whether they are saved or not."""
        with self._reading():
            self._review.judge(may_wait=True)
        carried = [
            each for each in self.variables if each.is_asked or each.role is Role.CARRIED or each.is_changing
        ]
        values = {
            each.variable.name: each.variable.get() for each in carried if each.is_open and not each.follows
        }
        return {
            name: each
            for name, each in values.items()
            if each is not UNBOUND and not self.findings.is_ignored(name)
        }

    def note_snapshot(self, snapshot: Snapshot) -> None:
        self.fit.check(snapshot)

    def close(self) -> None:
        for part in (self.hidden, self.variables, self._epoch_start, self.fit):
            part.close()
        del self._review, self._state
        self._outer = self._resumed = None
        self._passes = {}

    def _read(self, puller: FrameType | None, kind: str, jobs: Iterable[Any]) -> _Read:
        frames, read = list(frames_from(puller)), _Read(None, None, [], [])
        with self._reading():
            caller = read_caller(puller, kind, self._outer.loop if self._outer else None)
            self._note_wrappers(caller)
            for site in caller.sites:
                uses, tracked = self._review.read(site, jobs, is_pass=self._outer is not None)
                depths = [*read.depths, frames.index(site.frame)]
                read = _Read(read.loop or site.loop, read.uses or uses, read.tracked + tracked, depths)
        return read

    def _note_wrappers(self, caller: Caller) -> None:
        for each in caller.wrappers:
            finding = Finding(each.name, each.place, Remedy.OTHER, f"{each.fault}. Write", each.remedy)
            self.findings.add(f"{each.name} at {each.place}", finding)
        if caller.unreadable:
            self._note_unreadable(caller.unreadable)

    def _note_unreadable(self, why: str) -> None:
        self.variables.follow_unread()
        if not self._has_said_unreadable and self._speaks:
            advice = "Put what it keeps from pass to pass in the state, or name it in run.carry"
            log.warning(f"the loop's variables are neither saved nor checked, since {why}. {advice}")
        self._has_said_unreadable = True

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """Code or an object that cannot be read must not end the run."""
        try:
            yield
        except Exception as error:
            self._note_unreadable(f"reading it failed with {describe(error):.300}")

    def _restore_hidden(self) -> None:
        if self._resumed and isinstance(frozen := self._resumed["hidden"], Frozen):
            self.hidden.restore(frozen)

    def _objects_in_reach(self, puller: FrameType | None) -> dict[int, type]:
        """The values of the callers' variables, and what those hold directly."""
        callers = [frame for frame in frames_from(puller) if is_user_module(frame.f_globals.get("__name__"))]
        scopes = [each for frame in callers for each in (cpython.variables_of(frame), frame.f_globals)]
        values = [value for scope in scopes for value in list(scope.values())]
        holders = [
            getattr(each, "__dict__", None) if is_user_module(type(each).__module__) else each
            for each in values
        ]
        values += [
            each
            for holder in holders
            if type(holder) is dict and len(holder) < 1000
            for each in holder.values()
        ]
        return {id(each): type(each) for each in values}


def _forget_values(read: _Read) -> None:
    if read.uses:
        read.uses.read_above.clear()  # the loop may go on to drop them
