"""From a snapshot to a committed checkpoint, on one rank or many."""

import time
from collections.abc import Callable
from enum import StrEnum, auto
from functools import partial
from typing import Any

import msgspec
import xxhash

from stepkeeper._base import Hook, describe, is_disk_full
from stepkeeper._ranks import Team
from stepkeeper.coordinator import RankError

from ._committer import BestSoFar, Committer
from ._errors import CheckpointError
from ._parts import commit_parts, row_of, write_part
from ._retry import LASTING_SECS, Retry
from ._sharing import Assignment, Inventory, Share, assign, file_stems
from ._snapshot import Snapshot
from ._storage import Storage

# Is told that a snapshot is whole on every rank, and of this rank's share in it.
OnShared = Callable[[Snapshot, Share], object]


class _Verdict(StrEnum):
    """What the ranks agree to do after a try that failed."""

    GIVE_UP = auto()
    TRY_NOW = auto()
    TRY_LATER = auto()


class Writer:
    """Every rank writes its files. Rank 0, which has claimed the storage, commits them."""

    def __init__(self, storage: Storage, committer: Committer, retry: Retry, team: Team) -> None:
        self._storage, self._committer, self._retry, self._team = storage, committer, retry, team
        self.on_commit: Hook[[int, BestSoFar]] = Hook()  # with the step

    def write(self, snapshot: Snapshot, on_shared: OnShared = lambda snapshot, share: None) -> bool:
        """Try until the checkpoint is committed. Returns False if it was dropped for a newer snapshot."""
        retry = self._retry
        try:
            while True:
                retry.begin_try(snapshot.nbytes)
                try:
                    best_so_far = self._try(snapshot, on_shared)
                except Exception as error:
                    verdict, description = self._agree_on(error)
                    if verdict == _Verdict.GIVE_UP:
                        raise
                else:
                    retry.note_success()
                    self.on_commit(snapshot.step, best_so_far)
                    return True
                if verdict == _Verdict.TRY_LATER:
                    retry.note_failure(description)
                    if self._team.agree("write", retry.pause, any):
                        return False
        except BaseException:
            retry.note_end()
            raise

    def share_out(self, snapshot: Snapshot | None) -> Share | None:
        """Agree on which rank would write what, and touch no storage. None if any rank has no snapshot."""

        def decide(proposals: list[Any]) -> list[Share] | list[None]:
            if snapshot is None or None in proposals:
                return [None] * len(proposals)
            return self._shares(snapshot, proposals)

        share = self._team.agree(
            "write", lambda: snapshot and self._take_stock(snapshot), decide, scatter=True
        )
        return share and _as_share(share)

    def _try(self, snapshot: Snapshot, on_shared: OnShared) -> BestSoFar:
        def begin(proposals: list[Any]) -> list[tuple[str, Share]]:
            shares = self._shares(snapshot, proposals)
            name = self._storage.stage(snapshot.step).name
            return [(name, share) for share in shares]

        def write() -> Any:
            on_shared(snapshot, share)
            return write_part(snapshot, staging, share.assignments, is_alone=self._team.size == 1)

        try:
            name, agreed = self._team.agree("write", partial(self._take_stock, snapshot), begin, scatter=True)
            staging, share = self._storage.files(name), _as_share(agreed)
            commit = partial(
                commit_parts, self._committer, staging, snapshot.step, snapshot.metrics, snapshot.is_rescued
            )
            best_so_far = self._team.agree("write", write, commit)
        except BaseException:
            if self._team.rank == 0:
                self._committer.abandon()
            raise
        return msgspec.convert(best_so_far, BestSoFar)

    def _agree_on(self, error: Exception) -> tuple[str, str]:
        """Only the rank that met an error knows its kind. The others have a RankError that tells of it."""
        where = f" on rank {self._team.rank}" if self._team.size > 1 else ""
        account = {
            "text": f"{describe(error):.500}{where}",
            "is_disk": isinstance(error, OSError),
            "is_fatal": not isinstance(error, OSError | RankError),
            "is_full": is_disk_full(error),
            "is_out_of_time": self._retry.is_out_of_time,
        }
        try:
            verdict, description = self._team.agree("write", lambda: account, self._judge)
        except RankError:
            return _Verdict.GIVE_UP, ""
        return verdict, description

    def _judge(self, accounts: list[dict[str, Any]]) -> tuple[str, str]:
        def on_any_rank(flag: str) -> bool:
            return any(account[flag] for account in accounts)

        if on_any_rank("is_fatal") or not on_any_rank("is_disk"):
            return _Verdict.GIVE_UP, ""
        is_lasting = self._retry.failing_secs >= LASTING_SECS or on_any_rank("is_out_of_time")
        if on_any_rank("is_full") and self._committer.make_room(is_lasting):
            return _Verdict.TRY_NOW, ""
        text = next(account["text"] for account in accounts if account["is_disk"])
        return _Verdict.GIVE_UP if on_any_rank("is_out_of_time") else _Verdict.TRY_LATER, text

    def _take_stock(self, snapshot: Snapshot) -> tuple[int, Inventory]:
        """The step, and what this rank has, unless it is alone."""
        snapshot.wait_for_gpus()  # inside the agreement, so that all ranks hear of a failure
        inventory: Inventory = {}
        for name, region in snapshot.regions.items() if self._team.size > 1 else ():
            inventory[name] = []
            for at in region.layout.order:
                data = region.memory[slice(*region.layout.spans[at])]
                digest = xxhash.xxh3_128(ascii(row_of(region.layout.leaves[at])).encode())
                digest.update(data.data)
                inventory[name].append((digest.hexdigest(), len(data)))
        return snapshot.step, inventory

    def _shares(self, snapshot: Snapshot, proposals: list[Any]) -> list[Share]:
        """Of each rank."""
        steps, now = [step for step, _ in proposals], time.time_ns()
        if len(set(steps)) > 1:
            raise CheckpointError(f"the ranks are saving different steps: {steps}")
        if self._team.size > 1:
            return [Share(now, own) for own in assign([inventory for _, inventory in proposals])]
        stems = file_stems(snapshot.regions)
        return [
            Share(now, [Assignment(f"{stem}.safetensors", name, None, None) for name, stem in stems.items()])
        ]


def _as_share(sent: Any) -> Share:
    taken_ns, assignments = sent
    return Share(taken_ns, [Assignment(*each) for each in assignments])
