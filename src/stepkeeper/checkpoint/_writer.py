"""From a snapshot to a committed checkpoint, on one rank or many."""

import contextlib
import errno
import time
import weakref
from enum import StrEnum, auto
from functools import partial
from typing import Any

import msgspec
import xxhash

from stepkeeper._base import describe, is_disk_full
from stepkeeper._frameworks import Bytes, Leaf
from stepkeeper._ranks import Team
from stepkeeper.coordinator import RankError

from ._committer import BestSoFar, Committer
from ._divergence import merge_ranks
from ._errors import CheckpointError, DamagedCheckpointError
from ._format import CheckpointFiles, File, Manifest, Mesh, NotFinite, Tree, header_for, write_files
from ._retry import LASTING_SECS, Retry
from ._sharing import Assignment, Inventory, assign, file_stems, merge_trees, meshes_of
from ._snapshot import Layout, Region, Snapshot, scan
from ._state import RUN_STATE_NAME
from ._storage import Storage


class _Verdict(StrEnum):
    """What the ranks agree to do after a try that failed."""

    GIVE_UP = auto()
    TRY_NOW = auto()
    TRY_LATER = auto()


class Writer:
    """Every rank writes its files. Rank 0, which has claimed the storage, commits them."""

    def __init__(self, storage: Storage, committer: Committer, retry: Retry, team: Team) -> None:
        self._storage, self._committer, self._retry, self._team = storage, committer, retry, team
        # These are cached, because building them for thousands of arrays would hold the GIL.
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
                    if verdict == _Verdict.GIVE_UP:
                        raise
                else:
                    retry.note_success()
                    return best_so_far
                if verdict == _Verdict.TRY_LATER:
                    retry.note_failure(description)
                    if self._team.agree("write", retry.pause, any):
                        return None
        except BaseException:
            retry.note_end()
            raise

    def _try(self, snapshot: Snapshot) -> BestSoFar:
        try:
            take_stock, begin = partial(self._take_stock, snapshot), partial(self._begin, snapshot)
            name, assigned = self._team.agree("write", take_stock, begin, scatter=True)
            staging, assignments = self._storage.files(name), [Assignment(*each) for each in assigned]
            write_part = partial(self._write_part, snapshot, staging, assignments)
            best_so_far = self._team.agree("write", write_part, partial(self._commit, snapshot, staging))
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
                digest = xxhash.xxh3_128(ascii(_row(region.layout.leaves[at])).encode())
                digest.update(data.data)
                inventory[name].append((digest.hexdigest(), len(data)))
        return snapshot.step, inventory

    def _begin(self, snapshot: Snapshot, proposals: list[Any]) -> list[tuple[str, list[Assignment]]]:
        """For each rank, the name of the folder to write to and its files there."""
        steps = [step for step, _ in proposals]
        if len(set(steps)) > 1:
            raise CheckpointError(f"the ranks are saving different steps: {steps}")
        staging = self._storage.stage(snapshot.step).name
        if self._team.size > 1:
            return [(staging, own) for own in assign([inventory for _, inventory in proposals])]
        stems = file_stems(snapshot.regions)
        files = [Assignment(f"{stem}.safetensors", name, None, None) for name, stem in stems.items()]
        return [(staging, files)]

    def _write_part(
        self, snapshot: Snapshot, staging: CheckpointFiles, assignments: list[Assignment]
    ) -> dict[str, Any]:
        contents = [self._contents(snapshot.regions[each.name], each.positions) for each in assignments]
        by_file = {each.file: pieces for each, (_, pieces) in zip(assignments, contents, strict=True)}
        checksums = write_files(staging, by_file)
        # The scan comes before the sync, while the disk works. A NaN in a run's own state is a loader's data.
        names = [name for name in snapshot.regions if name != RUN_STATE_NAME]
        not_finite = [(name, *found) for name in names for found in scan(snapshot.regions[name])]
        if self._team.size > 1:  # a lone rank syncs its files together with the manifest
            staging.sync(each.file for each in assignments)
        snapshot.before_commit()
        files = []
        for each, (rows, pieces), sums in zip(assignments, contents, checksums, strict=True):
            files.append(vars(File(each.file, each.name, each.ranks, sum(map(len, pieces)), sums, rows)))
        meshes = meshes_of(snapshot.regions) if self._team.size > 1 else []
        return {"files": files, "trees": snapshot.trees, "not_finite": not_finite, "meshes": meshes}

    def _contents(self, region: Region, positions: list[int] | None) -> tuple[list[Any], list[bytes | Bytes]]:
        """One file's rows for the manifest, and its pieces."""
        layout = region.layout
        if layout not in self._tables:
            rows = [_row(layout.leaves[at]) for at in layout.order]
            self._tables[layout] = rows, header_for(rows)
        rows, header = self._tables[layout]
        if positions is None or len(positions) == len(rows):
            return rows, [header, region.memory]
        rows = [rows[position] for position in positions]
        data = [region.memory[slice(*layout.spans[layout.order[position]])] for position in positions]
        return rows, [header_for(rows), *data]

    def _commit(self, snapshot: Snapshot, staging: CheckpointFiles, parts: list[dict[str, Any]]) -> BestSoFar:
        files = [File(**file) for part in parts for file in part["files"]]
        for file in files:
            _check_arrival(staging, file)
        trees = [Tree(*each) for each in merge_trees([part["trees"] for part in parts])]
        not_finite = merge_ranks(NotFinite(*row) for part in parts for row in part["not_finite"])
        meshes = list({repr(each): Mesh(*each) for part in parts for each in part["meshes"]}.values())
        draft = Manifest(
            snapshot.step, time.time(), len(parts), {}, files, trees, [], not_finite, None, meshes
        )
        unsynced = [file.file for file in files] if self._team.size == 1 else []
        return self._committer.commit(staging, draft, snapshot.metrics, unsynced)


def _row(leaf: Leaf) -> list[Any]:
    """As the manifest lists an array."""
    place = (leaf.shard.whole, leaf.shard.offsets) if leaf.shard else ()
    return [leaf.key, leaf.dtype, leaf.shape, *place]


def _check_arrival(staging: CheckpointFiles, file: File) -> None:
    """A rank's word is not enough: its file system may have put the file somewhere else."""
    found = 0
    # On NFS, only opening a file gives its present size.
    with contextlib.suppress(DamagedCheckpointError), staging.open(file.file) as opened:
        found = opened.size
    if found != file.size:
        sizes = f"the file has {found:,} bytes, not the {file.size:,} that were written"
        raise OSError(errno.EIO, sizes, f"{staging.location}/{file.file}")
