"""Ranks with uneven numbers of batches, under `ddp.join()`.

All ranks end each step together. One that is out of data takes empty steps, so the counts stay equal, and
it is there for every job, save and stop.
"""

import weakref
from collections.abc import Callable, Iterator
from time import monotonic_ns
from typing import Any, NamedTuple

from stepkeeper._base import Hook
from stepkeeper._frameworks import Join, adapters

from ._context import RunContext


class StepEnd(NamedTuple):
    """What each rank says as a step ends. All of them hear the greatest of each."""

    steps: int
    goes_on: int  # to the boundary after this step, and not out of the loop
    must_meet: int = False
    has_broken: int = False  # it has left its loop early


class Joins:
    def __init__(self, context: RunContext, is_in_step: Callable[[], bool]) -> None:
        self._counters, self._is_in_step = context.counters, weakref.WeakMethod(is_in_step)
        self._team, self._step_series = context.team, context.stats.series("step")
        self._open: list[Join | None] = []
        self._undo: list[Callable[[], None] | None] = []
        self.on_leave: Hook[[]] = Hook()
        self._may_be_apart = False  # whether other ranks may have steps left, when this one's loop ends
        # With `throw_on_early_termination`, of the pass that ends with the shortest rank's:
        self.was_cut_short = self.is_in_shortened_pass = self.is_about_to_step = False
        if not context.is_alone:
            self._undo = [adapter.watch_joins(self) for adapter in adapters()]
            join = next(filter(None, (adapter.open_join() for adapter in adapters())), None)
            if context.team.agree("open", lambda: join is not None, all):
                self._enter(join)

    @property
    def current(self) -> Join | None:
        """The one whose ranks end their steps together."""
        join = self._innermost
        return join if join and not join.ends_with_shortest else None

    @property
    def _innermost(self) -> Join | None:
        return self._open[-1] if self._open else None

    def note_join(self, join: Join | None) -> None:
        is_in_step = self._is_in_step()
        self._enter(None if is_in_step is None or is_in_step() else join)

    def leave_join(self, has_failed: bool) -> None:
        try:
            if self._innermost and not has_failed:
                self.on_leave()
        finally:
            if self._open and self._open.pop():
                self.is_in_shortened_pass = False
            self._may_be_apart = self.current is not None

    def begin_loop(self) -> None:
        self._may_be_apart = True

    def end_step(self, must_meet: bool) -> bool:
        """A step that this rank has trained in. Return whether any rank must meet after it."""
        return bool(self._agree(StepEnd(self._counters.step, goes_on=True, must_meet=must_meet)).must_meet)

    def take_empty_step(self, has_broken: bool, close_loop: Callable[[], None]) -> StepEnd | None:
        """Sit out the other ranks' next step, if they take one. None if all are known to be done."""
        if not (self.current and self._may_be_apart):
            return None
        start, own = monotonic_ns(), self._team.progress().steps
        agreed = self._agree(StepEnd(own, goes_on=False, has_broken=has_broken))
        if agreed.goes_on and has_broken:
            close_loop()  # which counts its last step, if a variable has kept it open
        if agreed.steps > own:
            self._counters.step = agreed.steps
            self._step_series.record(start, monotonic_ns())
        return agreed

    def up_to_shortest(self, batches: Iterator[Any]) -> Iterator[Any]:
        """For `throw_on_early_termination`, where torch would raise in the middle of a step."""
        self.was_cut_short = False
        join = self._innermost
        return self._while_all_have_one(join, batches) if join and join.ends_with_shortest else batches

    def close(self) -> None:
        self._open = []
        while self._undo:
            if undo := self._undo.pop():
                undo()

    def _agree(self, own: StepEnd) -> StepEnd:
        assert self.current
        agreed = StepEnd(*self.current.finish_step(list(own)))
        self._may_be_apart = bool(agreed.goes_on)
        return agreed

    def _enter(self, join: Join | None) -> None:
        self._open.append(join)
        if self.current:
            self._may_be_apart = True
            self._counters.alert()

    def _while_all_have_one(self, join: Join, batches: Iterator[Any]) -> Iterator[Any]:
        self.is_in_shortened_pass = True
        while True:
            batch = next(batches, self)
            self.is_about_to_step = batch is not self
            any_has_one, any_lacks_one = join.greatest([batch is not self, batch is self])
            self.is_about_to_step = False
            if any_lacks_one:
                self.was_cut_short, self.is_in_shortened_pass = bool(any_has_one), False
                return
            yield batch
