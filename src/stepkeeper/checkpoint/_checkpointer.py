"""The checkpointer: a quick copy on the caller's thread, and the slow write in the background."""

import functools
import logging
import operator
import os
import threading
import weakref
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, Self, cast

from stepkeeper._base._background import Background
from stepkeeper._base._latch import Latch
from stepkeeper._base._log import log
from stepkeeper._ranks._team import Team
from stepkeeper.checkpoint import _retry
from stepkeeper.checkpoint._catalog import Catalog
from stepkeeper.checkpoint._committer import BestSoFar, Committer
from stepkeeper.checkpoint._errors import CheckpointError
from stepkeeper.checkpoint._format._manifest import RUN_STATE_NAME, read_manifest
from stepkeeper.checkpoint._format._reader import Reader
from stepkeeper.checkpoint._restorer import Restorer
from stepkeeper.checkpoint._retention import Retention
from stepkeeper.checkpoint._snapshot._arena import Arena
from stepkeeper.checkpoint._state._encode import check_names, encode
from stepkeeper.checkpoint._storage._folder import FolderStorage, identity_of
from stepkeeper.checkpoint._storage._location import readable, refuse_to_write_inside
from stepkeeper.checkpoint._writer import Snapshot, Writer
from stepkeeper.coordinator import _errors, _exit
from stepkeeper.stats import ScopedAllocatorOptions, StringTensorInfoMap
from stepkeeper.stats._span import F

_STEP_LIMIT = 2**63
_STALL_POLL_SECS = 0.1


def _one_call_at_a_time(method: F) -> F:
    """Two saves would copy into one buffer. The lock is reentrant so that we can refuse, not hang.

    Not a context manager, whose `__exit__` a Ctrl-C can skip.
    """

    @functools.wraps(method)
    def call(self: "Checkpointer", *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            if self._in_call:
                raise CheckpointError("a signal handler or a state_dict called the Checkpointer in mid-call")
            try:
                self._in_call = True
                return method(self, *args, **kwargs)
            finally:
                self._in_call = False

    return cast(F, call)


class Checkpointer:
    """CheckpointJob and restores a state in `directory`.

    It becomes the directory's one writer at the first `save` or `rewind`; until then it only reads.

    Args:
        directory: holds a `step-N` folder for each checkpoint. To restore, it may also be one such folder.
        keep: how many of the newest checkpoints stay; None keeps each for good.
        keep_best: a metric and "min" or "max", as in `("val_loss", "min")`. The best by it stays too.
        keep_every: each saved step that is a multiple of it stays for good.
        allocator: whether snapshots reuse one buffer, which by default they do.
    """

    _written: Latch  # set when the last write has ended
    _failure: BaseException | None
    _in_call: bool

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        keep: int | None = 3,
        keep_best: tuple[str, str] | None = None,
        keep_every: int | None = None,
        allocator: ScopedAllocatorOptions | None = None,
    ) -> None:
        self._directory = FolderStorage(directory)
        self._retention = Retention(keep, keep_best, keep_every)
        self._committer = Committer(self._directory, self._retention)
        self._retry = _retry.Retry(_retry.WAITING_PATIENCE_SECS)
        self._highest_step = _STEP_LIMIT  # no checkpoint is above it
        self._arena = Arena("checkpoint", allocator)
        self._forget_calls()
        self._use_team(Team())
        _instances.add(self)

    @_one_call_at_a_time
    def save(self, step: int, state: Mapping[str, Any], metrics: Mapping[str, float] | None = None) -> None:
        """Wait for the last write, copy `state`, and write the copy in the background."""
        self._start_write(self._snapshot(step, state, metrics))

    @_one_call_at_a_time
    def restore(self, state: MutableMapping[str, Any], step: int | None = None) -> int | None:
        """Restore, in place, the names in `state` from the newest whole checkpoint, or from `step`.

        Returns the step, or None if nothing was ever saved here.
        """
        check_names(state)
        self._await_write()
        restored = self._restorer.restore(state, None if step is None else _checked(step))
        if self._directory.is_claimed:
            self._claim()
        return restored

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, in order."""
        self._await_write()
        return list(readable(self._directory))

    def best_step(self) -> int | None:
        """The best step that has not diverged, or None if no checkpoint has the metric.

        Without `keep_best`, the rule is the one that the checkpoints were saved with.
        """
        self._await_write()
        folders = readable(self._directory)
        if self._directory.path in folders.values():
            return min(folders)
        checkpoints = Catalog(self._directory).read_all()
        if self._retention.rule_for(checkpoints):
            return self._retention.best_step(checkpoints)
        scored = [step for step, info in checkpoints.items() if info.metrics and not info.diverged]
        if not scored:
            return None
        # Release 0.1 recorded no rule, but a Run stores a value only if it is better than all before it.
        if any(tree.name == RUN_STATE_NAME for tree in read_manifest(checkpoints[scored[-1]].folder).state):
            return scored[-1]
        name = next(iter(checkpoints[scored[-1]].metrics))
        raise CheckpointError(
            f"the checkpoints in {str(self._directory.path)!r} do not say which metric counts: "
            f"pass one, as in Checkpointer(directory, keep_best=({name!r}, 'min'))"
        )

    def signature(self, step: int | None = None) -> StringTensorInfoMap:
        """The dtype and shape of each array in the newest checkpoint, or in that of `step`."""
        self._await_write()
        found = Restorer(self._directory, Team()).read(
            None if step is None else _checked(step), Reader.signature
        )
        if found is None:
            raise CheckpointError(f"there is no checkpoint in {str(self._directory.path)!r}")
        signature: StringTensorInfoMap = found[1]
        return signature

    @_one_call_at_a_time
    def rewind(self, step: int) -> None:
        """Set the checkpoints after `step` aside, so that saving can go on from there."""
        step = _checked(step)
        self.wait()
        self._claim()
        for later, folder in reversed(self._directory.committed(above=step).items()):
            self._directory.set_aside(folder, later, "rewound")
        self._highest_step = step

    def wait(self) -> None:
        """Block until the last save is durable, and raise its error if it failed."""
        self._await_write()
        failure, self._failure = self._failure, None
        if failure is not None:
            _errors.unclaimed.pop(id(failure), None)
            raise failure

    @_one_call_at_a_time
    def close(self) -> None:
        """`wait`, then give up the lease and the buffer."""
        try:
            self.wait()
        finally:
            if self._written.is_set:
                self._directory.release()
                self._free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _await_write(self) -> None:
        while not self._written.wait(_STALL_POLL_SECS):
            self._retry.report_stall()

    def _free(self) -> None:
        self._arena.release()
        self._background.close()
        self._forget_write()

    def _forget_calls(self) -> None:
        self._lock, self._in_call = threading.RLock(), False
        self._forget_write()

    def _forget_write(self) -> None:
        written = Latch()
        written.set()
        self._written, self._failure = written, None
        self._background = Background("stepkeeper-checkpoint")

    def _use_team(self, team: Team) -> None:
        self._team = team
        self._restorer = Restorer(self._directory, team)
        self._writer = Writer(self._directory, self._committer, self._retry, team)
        self._retry.speaks = team.rank == 0

    def _claim(self) -> None:
        """Be the writer, and set aside what `restore` found damaged."""
        if self._team.rank != 0:
            return
        if not self._directory.is_claimed:
            refuse_to_write_inside(self._directory.path)
            self._highest_step = _STEP_LIMIT
            self._committer.forget()
            self._directory.claim()
        while self._restorer.skipped:
            step, identity = self._restorer.skipped.popitem()
            if identity == identity_of(folder := self._directory.path / f"step-{step}"):
                self._directory.set_aside(folder, step, "damaged")

    def _refuse_a_lower(self, step: int) -> None:
        """The directory is listed only in doubt, so that a failing disk cannot stop the caller here."""
        in_doubt = self._team.rank == 0 and step < self._highest_step
        if in_doubt and (later := self._directory.committed(above=step)):
            raise CheckpointError(
                f"cannot save step {step}: {str(self._directory.path)!r} has step {max(later)} already. "
                f"Call rewind({step}) to set the later checkpoints aside"
            )
        self._highest_step = step

    def _snapshot(self, step: int, state: Mapping[str, Any], metrics: Mapping[str, float] | None) -> Snapshot:
        step, numbers = _checked(step), None if metrics is None else _numbers(metrics)
        self.wait()
        entries = encode(state)
        self._claim()
        self._refuse_a_lower(step)
        trees = {name: entries[name].tree for name in state}
        return Snapshot(step, numbers, trees, self._arena.start_copy(entries), self._arena.wait)

    def _start_write(
        self,
        snapshot: Snapshot,
        on_end: Callable[[BestSoFar | None, BaseException | None], object] | None = None,
    ) -> None:
        """`on_end` is called on the writer's thread, and takes over the failure if there is one.

        It gets neither a best_so_far nor a failure if the snapshot was dropped for a newer one.
        """
        step, written, unstarted = snapshot.step, Latch(), threading.Lock()
        pending = [snapshot]  # popped, so that its memory is free before anyone is told of the end

        def write() -> None:
            if not unstarted.acquire(blocking=False):
                return
            best_so_far = failure = None
            try:
                best_so_far = self._writer.write(pending.pop())
            except BaseException as error:
                failure = error
                _errors.add_notes(error, [f"Writing step {step} to {str(self._directory.path)!r} failed."])
            try:
                if on_end:
                    on_end(best_so_far, failure)
                elif failure is not None:
                    self._failure = _errors.unclaimed[id(failure)] = failure
                if failure is not None:
                    log(logging.ERROR, "checkpoint failed", step=step, error=_errors.describe(failure))
            finally:
                written.set()

        _exit.arm()
        self._retry.begin_write(step)
        try:
            self._written = written
            if not self._background.submit(write):
                write()
        except BaseException:  # Ctrl-C, perhaps before the thread was told
            if unstarted.acquire(blocking=False):
                written.set()
            raise


_instances: weakref.WeakSet[Checkpointer] = weakref.WeakSet()


def _forget_writes() -> None:
    """A forked child has no writer thread, and must not wait for its parent's."""
    for checkpointer in _instances:
        checkpointer._forget_calls()


os.register_at_fork(after_in_child=_forget_writes)


def _checked(step: int) -> int:
    if isinstance(step, bool) or not hasattr(step, "__index__"):
        raise TypeError(f"a step must be a whole number; got {step!r}")
    if not 0 <= operator.index(step) < _STEP_LIMIT:
        raise ValueError(f"a step must be 0 or more, and below 2**63; got {step!r}")
    return operator.index(step)


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    numbers = {}
    for name, value in metrics.items():
        if not isinstance(name, str) or not hasattr(value, "__float__"):
            raise TypeError(f"metrics must map names to numbers; got {name!r}: {value!r}")
        numbers[name] = float(value.item() if hasattr(value, "item") else value)
    return numbers
