"""Restoring, taking a snapshot, writing it and hearing of its commit: what `Checkpointer` and `Run` share."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec

from stepkeeper._base import LARGEST_COUNT, Latch, add_notes, describe, log
from stepkeeper._ranks import Team

from . import _retry
from ._committer import BestSoFar, Committer
from ._errors import CheckpointError
from ._format import Reader
from ._rescued_parts import commit_rescued
from ._rescuer import Rescuer
from ._retention import Retention
from ._retry import Retry
from ._search import Fault, Search
from ._snapshot import Slots, Snapshot
from ._state import Encodings, encode
from ._storage import Storage
from ._write_queue import WriteQueue
from ._writer import Writer


class Restored(NamedTuple):
    step: int
    saved_ranks: int
    names_that_differed: list[str]  # between the ranks that saved them
    nbytes: int


class WriteResult(NamedTuple):
    """With neither a commit nor a failure, the snapshot was dropped for a newer one."""

    is_committed: bool
    failure: BaseException | None


class CheckpointManager:
    """One writer's checkpoints. Every rank of `team` has one, and all make the same calls.

    One thread at a time calls it. Any thread may read its attributes, wait on `written`, and ask `retry`.
    """

    def __init__(
        self, storage: Storage, retention: Retention, slots: Slots, team: Team, *, is_training: bool = False
    ) -> None:
        """While a run `is_training`, nobody waits for a write, so a failing one is tried for longer."""
        self.storage, self.retention = storage, retention
        self._slots, self._team, self._is_training = slots, team, is_training
        self.allocator_name = slots.allocator_name
        self._has_looked_for_rescued = False
        patience_secs = _retry.TRAINING_PATIENCE_SECS if is_training else _retry.WAITING_PATIENCE_SECS
        self.retry = Retry(
            patience_secs, speaks=team.rank == 0, is_alone=team.size == 1, medium=storage.medium
        )
        self.saved_step: int | None = None  # of the checkpoint that it restored or committed last
        self.restored_bytes = 0
        self.has_gone_back = False  # it has set a checkpoint aside
        self.best = BestSoFar()
        self._committer = Committer(storage, retention)
        self._writer = Writer(storage, self._committer, self.retry, team)
        self._highest_step = LARGEST_COUNT + 1  # no checkpoint is above it
        self._damaged: dict[int, Fault] = {}  # found by a restore, for the writer to set aside
        self._queue = WriteQueue()
        self._encodings: Encodings = {}
        self._writer.on_commit.subscribe(self._note_commit)

    @property
    def written(self) -> Latch:
        """Set when the last write has ended."""
        return self._queue.done

    def claim(self) -> None:
        """On rank 0: be the writer, commit what was rescued, and set aside what a restore found damaged."""
        if self._team.rank != 0:
            return
        if not self.storage.is_claimed:
            self._highest_step = LARGEST_COUNT + 1
            self._committer.forget()
            self._writer.forget()
            self.storage.claim()
            self._has_looked_for_rescued = False
        if not self._has_looked_for_rescued:
            self.commit_rescued()
            self._has_looked_for_rescued = True
        while self._damaged:
            step, fault = self._damaged.popitem()
            if (files := self.storage.files(f"step-{step}")).identity() == fault.identity:
                self.storage.set_aside(files, step, "damaged")
                self.has_gone_back = True

    def make_room(self) -> bool:
        """Delete a checkpoint that the next save would, and return whether there was one."""
        return self._committer.make_room(is_lasting=False)

    def restore(self, plan_for: Callable[[Reader], Callable[[], None]], step: int | None) -> Restored | None:
        """Restore from `step`, or the newest whole checkpoint. None if there was none.

        `plan_for` reads all that it needs of a checkpoint, and returns the function that makes the changes.
        """

        def plan(reader: Reader) -> tuple[Restored, Callable[[], None]]:
            manifest = reader.manifest
            restored = Restored(manifest.step, manifest.ranks, reader.names_that_differ(), reader.nbytes)
            return restored, plan_for(reader)

        search, restored = Search(self.storage, self._team, wants_whole=not self._is_training), None
        if found := search.newest(plan, step):
            self._damaged |= search.faults
            restored, apply = found
            self._team.agree("restore", apply, lambda _: None)
            self.saved_step, self.restored_bytes = restored.step, restored.nbytes
        if self.storage.is_claimed:
            self.claim()
        return restored

    def rewind(self, step: int) -> list[int]:
        """On rank 0: set the checkpoints after `step` aside, and return their steps."""
        self.claim()
        later = self.storage.committed(above=step)
        for each, files in reversed(later.items()):
            self.storage.set_aside(files, each, "rewound")
            self.has_gone_back = True
        self._highest_step = step
        return list(later)

    def survey(self, step: int) -> None:
        """Read the storage now, so that `best` is known and no snapshot from `step` on has to list it."""

        def read() -> BestSoFar:
            self._refuse_a_lower(step)
            return self._committer.survey()

        self.best = msgspec.convert(self._team.decide("open", read), BestSoFar)

    def snapshot(
        self, step: int, state: Mapping[str, Any], metrics: dict[str, float] | None, is_optional: bool = False
    ) -> Snapshot:
        """Copy `state` over the last snapshot, once that is written. It need not be written itself.

        One that `is_optional` may be refused, as `Slots.start_copy` says.
        """
        self.written.wait()
        entries = encode(state, is_alone=self._team.size == 1, last=self._encodings)
        self.claim()
        self._refuse_a_lower(step)
        trees = {name: entries[name].tree for name in state}
        return Snapshot(step, metrics, trees, self._slots.start_copy(entries, is_optional), self._slots.wait)

    def write(self, snapshot: Snapshot, on_end: Callable[[WriteResult], object]) -> None:
        """Start writing the last snapshot.

        `on_end` hears on the writer's thread how that ended, before `written` is set, and takes any failure.
        """
        step = snapshot.step
        pending = [snapshot]  # popped, so that its memory is free before anyone is told of the end

        def write() -> None:
            result = self._write(pending.pop())
            on_end(result)
            if result.failure is not None:
                log.error("checkpoint failed", step=step, error=describe(result.failure))

        self.retry.begin_write(step)
        self._queue.submit(write)

    def make_rescuer(self) -> Rescuer | None:
        """After the restore, on all ranks. None if the slots keep no snapshots."""
        if not self._slots.keeps:
            return None
        place = None
        if self._team.size > 1:
            self._team.decide("open", self._committer.prune_rescued)
            name = self._team.decide("open", lambda: self.storage.new_rescue_place().name)
            place = self.storage.rescue_place(name)
        rescuer = Rescuer(self._slots, self._writer, self._queue, self.retry, self._team, self.storage, place)
        # An optimizer has no state until its first step, so only a resumed run knows its size.
        if self.restored_bytes:
            rescuer.prepare(self.restored_bytes)
        return rescuer

    def commit_rescued(self) -> None:
        """On rank 0, once no rank writes any more."""
        if (step := commit_rescued(self.storage, self._committer)) is not None:
            self.saved_step = step

    def free(self) -> None:
        """After the last write: give up the buffer and the thread. The claim stays."""
        self._slots.release()
        self._queue.close()

    def _write(self, snapshot: Snapshot) -> WriteResult:
        try:
            if self._slots.is_shared:
                snapshot.before_sharing()
            if is_committed := self._writer.write(snapshot, on_shared=self._slots.keep):
                self._slots.drop_all()
        except BaseException as error:
            add_notes(error, [f"Writing step {snapshot.step} to {self.storage.location!r} failed."])
            return WriteResult(False, error)
        return WriteResult(is_committed, None)

    def _note_commit(self, step: int, best: BestSoFar) -> None:
        self.best, self.saved_step = best, step

    def _refuse_a_lower(self, step: int) -> None:
        """The storage is listed only in doubt, so that a failing disk cannot stop the caller here."""
        in_doubt = self._team.rank == 0 and step < self._highest_step
        if in_doubt and (later := self.storage.committed(above=step)):
            why = f"cannot save step {step}: {self.storage.location!r} has step {max(later)} already"
            raise CheckpointError(f"{why}. Call rewind({step}) to set the later checkpoints aside")
        self._highest_step = step
