"""Restoring, taking a snapshot, writing it and hearing of its commit: what `Checkpointer` and `Run` share."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec

from stepkeeper._base import LARGEST_COUNT, Background, Latch, add_notes, describe, in_forked_child, log
from stepkeeper._ranks import Team
from stepkeeper.coordinator import arm_exit

from . import _retry
from ._committer import BestSoFar, Committer
from ._errors import CheckpointError
from ._format import Reader
from ._retention import Retention
from ._retry import Retry
from ._search import Fault, Search
from ._snapshot import Arena, Snapshot
from ._state import encode
from ._storage import Storage
from ._writer import Writer


class Restored(NamedTuple):
    step: int
    saved_ranks: int
    names_that_differed: list[str]  # between the ranks that saved them


class WriteResult(NamedTuple):
    """With neither a commit nor a failure, the snapshot was dropped for a newer one."""

    is_committed: bool
    failure: BaseException | None


class CheckpointManager:
    """One writer's checkpoints. Every rank of `team` has one, and all make the same calls.

    One thread at a time calls it. Any thread may read its attributes, wait on `written`, and ask `retry`.
    """

    written: Latch  # set when the last write has ended

    def __init__(
        self, storage: Storage, retention: Retention, arena: Arena, team: Team, *, is_training: bool = False
    ) -> None:
        """While a run `is_training`, nobody waits for a write, so a failing one is tried for longer."""
        self.storage, self.retention = storage, retention
        self._arena, self._team, self._is_training = arena, team, is_training
        self.allocator_name = arena.allocator_name
        patience_secs = _retry.TRAINING_PATIENCE_SECS if is_training else _retry.WAITING_PATIENCE_SECS
        self.retry = Retry(patience_secs, speaks=team.rank == 0, is_alone=team.size == 1)
        self.saved_step: int | None = None  # of the checkpoint that it restored or committed last
        self.best = BestSoFar()
        self._committer = Committer(storage, retention)
        self._writer = Writer(storage, self._committer, self.retry, team)
        self._highest_step = LARGEST_COUNT + 1  # no checkpoint is above it
        self._damaged: dict[int, Fault] = {}  # found by a restore, for the writer to set aside
        self._forget_write()
        in_forked_child.subscribe(self._forget_write)  # a child must not wait for its parent's thread

    def claim(self) -> None:
        """Be the writer, and set aside what a restore found damaged. Only rank 0 does."""
        if self._team.rank != 0:
            return
        if not self.storage.is_claimed:
            self._highest_step = LARGEST_COUNT + 1
            self._committer.forget()
            self.storage.claim()
        while self._damaged:
            step, fault = self._damaged.popitem()
            if (files := self.storage.files(f"step-{step}")).identity() == fault.identity:
                self.storage.set_aside(files, step, "damaged")

    def make_room(self) -> bool:
        """Delete a checkpoint that the next save would, and return whether there was one."""
        return self._committer.make_room(is_lasting=False)

    def restore(self, plan_for: Callable[[Reader], Callable[[], None]], step: int | None) -> Restored | None:
        """Restore from `step`, or the newest whole checkpoint. None if there was none.

        `plan_for` reads all that it needs of a checkpoint, and returns the function that makes the changes.
        """

        def plan(reader: Reader) -> tuple[Restored, Callable[[], None]]:
            restored = Restored(reader.manifest.step, reader.manifest.ranks, reader.names_that_differ())
            return restored, plan_for(reader)

        search, restored = Search(self.storage, self._team, wants_whole=not self._is_training), None
        if found := search.newest(plan, step):
            self._damaged |= search.faults
            restored, apply = found
            self._team.agree("restore", apply, lambda _: None)
            self.saved_step = restored.step
        if self.storage.is_claimed:
            self.claim()
        return restored

    def rewind(self, step: int) -> list[int]:
        """On rank 0: set the checkpoints after `step` aside, and return their steps."""
        self.claim()
        later = self.storage.committed(above=step)
        for each, files in reversed(later.items()):
            self.storage.set_aside(files, each, "rewound")
        self._highest_step = step
        return list(later)

    def survey(self, step: int) -> None:
        """Read the storage now, so that `best` is known and no snapshot from `step` on has to list it."""

        def read() -> BestSoFar:
            self._refuse_a_lower(step)
            return self._committer.survey()

        self.best = msgspec.convert(self._team.decide("open", read), BestSoFar)

    def snapshot(self, step: int, state: Mapping[str, Any], metrics: dict[str, float] | None) -> Snapshot:
        """Copy `state` over the last snapshot, once that is written. It need not be written itself."""
        self.written.wait()
        entries = encode(state, is_alone=self._team.size == 1)
        self.claim()
        self._refuse_a_lower(step)
        trees = {name: entries[name].tree for name in state}
        return Snapshot(step, metrics, trees, self._arena.start_copy(entries), self._arena.wait)

    def write(self, snapshot: Snapshot, on_end: Callable[[WriteResult], object]) -> None:
        """Start writing the last snapshot.

        `on_end` hears on the writer's thread how that ended, before `written` is set, and takes any failure.
        """
        step, written, unstarted = snapshot.step, Latch(), threading.Lock()
        pending = [snapshot]  # popped, so that its memory is free before anyone is told of the end

        def write() -> None:
            if not unstarted.acquire(blocking=False):
                return
            best = failure = None
            try:
                if best := self._writer.write(pending.pop()):
                    self.best, self.saved_step = best, step
            except BaseException as error:
                failure = error
                add_notes(error, [f"Writing step {step} to {self.storage.location!r} failed."])
            try:
                on_end(WriteResult(best is not None, failure))
                if failure is not None:
                    log.error("checkpoint failed", step=step, error=describe(failure))
            finally:
                written.set()

        arm_exit()
        self.retry.begin_write(snapshot.step)
        try:
            self.written = written
            if not self._background.submit(write):
                write()
        except BaseException:  # a Ctrl-C, perhaps before the thread was told
            if unstarted.acquire(blocking=False):
                written.set()
            raise

    def free(self) -> None:
        """After the last write: give up the buffer and the thread. The claim stays."""
        self._arena.release()
        self._background.close()
        self._forget_write()

    def _forget_write(self) -> None:
        self.written, self._background = Latch(is_set=True), Background("stepkeeper-checkpoint")

    def _refuse_a_lower(self, step: int) -> None:
        """The storage is listed only in doubt, so that a failing disk cannot stop the caller here."""
        in_doubt = self._team.rank == 0 and step < self._highest_step
        if in_doubt and (later := self.storage.committed(above=step)):
            why = f"cannot save step {step}: {self.storage.location!r} has step {max(later)} already"
            raise CheckpointError(f"{why}. Call rewind({step}) to set the later checkpoints aside")
        self._highest_step = step
