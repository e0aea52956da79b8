"""From a snapshot to a committed checkpoint, on one rank or many."""

import errno
import os
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from stepkeeper._ranks._team import RankError, Team
from stepkeeper.checkpoint._committer import BestSoFar, Committer
from stepkeeper.checkpoint._divergence import merge_ranks
from stepkeeper.checkpoint._errors import CheckpointError, is_disk_full
from stepkeeper.checkpoint._format._manifest import RUN_STATE_NAME, File, Manifest, NotFinite, Tree
from stepkeeper.checkpoint._format._sharing import Assignment, Inventory, assign, file_stems, merge_trees
from stepkeeper.checkpoint._format._tensor_file import header_for, write_files
from stepkeeper.checkpoint._retry import LASTING_SECS, Retry
from stepkeeper.checkpoint._snapshot._arena import Bytes, Layout, Region
from stepkeeper.checkpoint._snapshot._not_finite import scan
from stepkeeper.checkpoint._storage._folder import FolderStorage, sync
from stepkeeper.coordinator._errors import describe

# What the ranks agree to do after a try that failed.
_GIVE_UP, _TRY_NOW, _TRY_LATER = "give up", "try now", "try later"


@dataclass
class Snapshot:
    """A copy of the state at one step, which training can no longer change."""

    step: int
    metrics: dict[str, float] | None  # None keeps those of a checkpoint that it replaces
    trees: dict[str, Any]
    regions: dict[str, Region]
    wait_for_gpus: Callable[[], None]  # until then the regions lack what is on its way from a GPU
    # Called on the writer's thread, to make durable whatever must be so before this checkpoint counts.
    before_commit: Callable[[], object] | None = None

    @property
    def nbytes(self) -> int:
        return sum(region.layout.nbytes for region in self.regions.values())


class Writer:
    """Every rank writes its files. Rank 0, which holds the directory, commits them."""

    def __init__(self, directory: FolderStorage, committer: Committer, retry: Retry, team: Team) -> None:
        self._directory, self._committer, self._retry, self._team = directory, committer, retry, team
        # Remembered, because building these for thousands of arrays would hold the GIL.
        self._tables: weakref.WeakKeyDictionary[Layout, tuple[list[Any], bytes]] = weakref.WeakKeyDictionary()

    def write(self, snapshot: Snapshot) -> BestSoFar | None:
        """Try until the checkpoint is committed. Returns None if it was dropped for a newer snapshot."""
        retry = self._retry
        try:
            while True:
                retry.begin_try(snapshot.nbytes)
                try:
                    best_so_far = self._try(snapshot)
                except Exception as error:
                    verdict, description = self._agree_on(error)
                    if verdict == _GIVE_UP:
                        raise
                else:
                    retry.note_success()
                    return best_so_far
                if verdict == _TRY_LATER:
                    retry.note_failure(description)
                    if self._team.agree("write", retry.pause, any):
                        return None
        except BaseException:
            retry.note_end()
            raise

    def _try(self, snapshot: Snapshot) -> BestSoFar:
        try:
            staging, assignments = self._team.agree(
                "write",
                lambda: [snapshot.step, self._inventory(snapshot)],
                lambda each: self._begin(snapshot, each),
                scatter=True,
            )
            folder = self._directory.path / staging
            best_so_far = self._team.agree(
                "write",
                lambda: self._write_part(snapshot, folder, [Assignment(*each) for each in assignments]),
                lambda parts: self._commit(snapshot, folder, parts),
            )
        except BaseException:
            if self._team.rank == 0:
                self._committer.abandon()
            raise
        return BestSoFar.parse(*best_so_far)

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
            return _GIVE_UP, ""
        return verdict, description

    def _judge(self, accounts: list[dict[str, Any]]) -> tuple[str, str]:
        def on_any_rank(flag: str) -> bool:
            return any(account[flag] for account in accounts)

        if on_any_rank("is_fatal") or not on_any_rank("is_disk"):
            return _GIVE_UP, ""
        is_lasting = self._retry.failing_secs >= LASTING_SECS or on_any_rank("is_out_of_time")
        if on_any_rank("is_full") and self._committer.make_room(is_lasting):
            return _TRY_NOW, ""
        text = next(account["text"] for account in accounts if account["is_disk"])
        return _GIVE_UP if on_any_rank("is_out_of_time") else _TRY_LATER, text

    def _inventory(self, snapshot: Snapshot) -> Inventory | None:
        snapshot.wait_for_gpus()  # here, so that all ranks hear of a failure
        if self._team.size == 1:
            return None
        inventory: Inventory = {}
        for name, region in snapshot.regions.items():
            inventory[name] = []
            for at in region.layout.order:
                data = region.memory[slice(*region.layout.spans[at])]
                digest = xxhash.xxh3_128(ascii(region.layout.leaves[at][:4]).encode())
                digest.update(data.data)
                inventory[name].append((digest.hexdigest(), len(data)))
        return inventory

    def _begin(self, snapshot: Snapshot, proposals: list[Any]) -> list[tuple[str, list[Assignment]]]:
        """For each rank, the name of the folder to write to and its files there."""
        steps = [step for step, _ in proposals]
        if len(set(steps)) > 1:
            raise CheckpointError(f"the ranks are saving different steps: {steps}")
        staging = self._directory.stage(snapshot.step).name
        if self._team.size > 1:
            return [(staging, own) for own in assign([inventory for _, inventory in proposals])]
        stems = file_stems(snapshot.regions)
        return [
            (staging, [Assignment(f"{stem}.safetensors", name, None, None) for name, stem in stems.items()])
        ]

    def _write_part(self, snapshot: Snapshot, staging: Path, assignments: list[Assignment]) -> dict[str, Any]:
        contents = [self._contents(snapshot.regions[each.name], each.positions) for each in assignments]
        checksums = write_files(
            {staging / each.file: pieces for each, (_, pieces) in zip(assignments, contents, strict=True)}
        )
        # Scanned before the sync, while the disk works. A NaN in a run's own state is a loader's data.
        names = [name for name in snapshot.regions if name != RUN_STATE_NAME]
        not_finite = [(name, *found) for name in names for found in scan(snapshot.regions[name])]
        if self._team.size > 1:  # a lone rank syncs its files together with the manifest
            sync(*(staging / each.file for each in assignments))
        if snapshot.before_commit:
            snapshot.before_commit()
        files = [
            vars(File(each.file, each.name, each.ranks, sum(map(len, pieces)), sums, rows))
            for each, (rows, pieces), sums in zip(assignments, contents, checksums, strict=True)
        ]
        return {"files": files, "trees": snapshot.trees, "not_finite": not_finite}

    def _contents(self, region: Region, positions: list[int] | None) -> tuple[list[Any], list[bytes | Bytes]]:
        """One file's rows for the manifest, and its pieces."""
        layout = region.layout
        if layout not in self._tables:
            leaves = (layout.leaves[at] for at in layout.order)
            rows = [[leaf.key, leaf.dtype, leaf.shape, *(leaf.shard or ())] for leaf in leaves]
            self._tables[layout] = rows, header_for(rows)
        rows, header = self._tables[layout]
        if positions is None or len(positions) == len(rows):
            return rows, [header, region.memory]
        rows = [rows[position] for position in positions]
        data = [region.memory[slice(*layout.spans[layout.order[position]])] for position in positions]
        return rows, [header_for(rows), *data]

    def _commit(self, snapshot: Snapshot, staging: Path, parts: list[dict[str, Any]]) -> BestSoFar:
        files = [File(**file) for part in parts for file in part["files"]]
        for file in files:
            _check_arrival(staging / file.file, file.size)
        trees = [Tree(*each) for each in merge_trees([part["trees"] for part in parts])]
        not_finite = merge_ranks(NotFinite(*row) for part in parts for row in part["not_finite"])
        draft = Manifest(snapshot.step, time.time(), len(parts), {}, files, trees, [], not_finite)
        unsynced = [file.file for file in files] if self._team.size == 1 else []
        return self._committer.commit(staging, draft, snapshot.metrics, unsynced)


def _check_arrival(path: Path, size: int) -> None:
    """A rank's word is not enough: its file system may have put the file somewhere else."""
    descriptor = os.open(path, os.O_RDONLY)  # on NFS, only opening a file gives its present size
    try:
        found = os.fstat(descriptor).st_size
    finally:
        os.close(descriptor)
    if found != size:
        raise OSError(
            errno.EIO, f"the file has {found:,} bytes, not the {size:,} that were written", str(path)
        )
