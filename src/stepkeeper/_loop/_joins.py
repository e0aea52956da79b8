"""Ranks with uneven numbers of batches, under `ddp.join()`.

All ranks end each step together. One that is out of data takes empty steps, so the counts stay equal, and
it is there for every job, save and stop.
"""

import weakref
from collections.abc import Callable, Iterator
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
        self._open: list[Join | None] = []
        self._undo: list[Callable[[], None] | None] = []
        self.on_leave: Hook[[]] = Hook()
        self.may_be_apart = False  # whether other ranks may have steps left, when this one's loop ends
        self.was_cut_short = False
        if not context.is_alone:
            self._undo = [adapter.watch_joins(self) for adapter in adapters()]
            join = next(filter(None, (adapter.open_join() for adapter in adapters())), None)
            if context.team.agree("open", lambda: join is not None, all):
                self._enter(join)

    @property
    def current(self) -> Join | None:
        """The one whose ranks end their steps together."""
        join = self._open[-1] if self._open else None
        return join if join and not join.ends_with_shortest else None

    def note_join(self, join: Join | None) -> None:
        is_in_step = self._is_in_step()
        self._enter(None if is_in_step is None or is_in_step() else join)

    def leave_join(self, has_failed: bool) -> None:
        try:
            if self.current and not has_failed:
                self.on_leave()
        finally:
            del self._open[-1:]
            self.may_be_apart = self.current is not None

    def end_step(self, own: StepEnd) -> StepEnd:
        assert self.current
        agreed = StepEnd(*self.current.finish_step(list(own)))
        self.may_be_apart = bool(agreed.goes_on)
        return agreed

    def up_to_shortest(self, batches: Iterator[Any]) -> Iterator[Any]:
        """For `throw_on_early_termination`, where torch would raise in the middle of a step."""
        self.was_cut_short = False
        join = self._open[-1] if self._open else None
        return self._while_all_have_one(join, batches) if join and join.ends_with_shortest else batches

    def close(self) -> None:
        self._open = []
        while self._undo:
            if undo := self._undo.pop():
                undo()

    def _enter(self, join: Join | None) -> None:
        self._open.append(join)
        if self.current:
            self.may_be_apart = True
            self._counters.alert()

    def _while_all_have_one(self, join: Join, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            batch = next(batches, self)
            any_has_one, any_lacks_one = join.greatest([batch is not self, batch is self])
            if any_lacks_one:
                self.was_cut_short = bool(any_has_one)
                return
            yield batch
