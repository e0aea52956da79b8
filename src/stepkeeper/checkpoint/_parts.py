"""One rank's part of a checkpoint: writing its files, and committing the parts of all ranks."""

import contextlib
import errno
import time
import weakref
from typing import Any

from stepkeeper._frameworks import Bytes, Leaf

from ._committer import BestSoFar, Committer
from ._divergence import merge_ranks
from ._errors import DamagedCheckpointError
from ._format import CheckpointFiles, File, Manifest, Mesh, NotFinite, Tree, header_for, write_files
from ._sharing import Assignment, merge_trees, meshes_of
from ._snapshot import Layout, Region, Snapshot, scan
from ._state import RUN_STATE_NAME

# What a rank tells of the files that it has written, in JSON values.
Part = dict[str, Any]

# These are cached, because building them for thousands of arrays would hold the GIL.
_tables: weakref.WeakKeyDictionary[Layout, tuple[list[Any], bytes]] = weakref.WeakKeyDictionary()


def write_part(
    snapshot: Snapshot, staging: CheckpointFiles, assignments: list[Assignment], is_alone: bool
) -> Part:
    contents = [_contents(snapshot.regions[each.name], each.positions) for each in assignments]
    by_file = {each.file: pieces for each, (_, pieces) in zip(assignments, contents, strict=True)}
    checksums = write_files(staging, by_file)
    # The scan comes before the sync, while the disk works. A NaN in a run's own state is a loader's data.
    names = [name for name in snapshot.regions if name != RUN_STATE_NAME]
    not_finite = [(name, *found) for name in names for found in scan(snapshot.regions[name])]
    if not is_alone:  # a lone rank syncs its files together with the manifest
        staging.sync(each.file for each in assignments)
    snapshot.before_commit()
    files = []
    for each, (rows, pieces), sums in zip(assignments, contents, checksums, strict=True):
        files.append(vars(File(each.file, each.name, each.ranks, sum(map(len, pieces)), sums, rows)))
    meshes = [] if is_alone else meshes_of(snapshot.regions)
    return {"files": files, "trees": snapshot.trees, "not_finite": not_finite, "meshes": meshes}


def commit_parts(
    committer: Committer,
    staging: CheckpointFiles,
    step: int,
    metrics: dict[str, float] | None,
    is_rescued: bool,
    parts: list[Part],
) -> BestSoFar:
    check_arrival(staging, parts)
    files = [File(**file) for part in parts for file in part["files"]]
    trees = [Tree(*each) for each in merge_trees([part["trees"] for part in parts])]
    not_finite = merge_ranks(NotFinite(*row) for part in parts for row in part["not_finite"])
    meshes = list({repr(each): Mesh(*each) for part in parts for each in part["meshes"]}.values())
    draft = Manifest(
        step, time.time(), len(parts), {}, files, trees, [], not_finite, None, meshes, is_rescued
    )
    unsynced = [file.file for file in files] if len(parts) == 1 else []
    return committer.commit(staging, draft, metrics, unsynced)


def check_arrival(staging: CheckpointFiles, parts: list[Part]) -> None:
    """A rank's word is not enough: its file system may have put a file somewhere else."""
    for file in (File(**file) for part in parts for file in part["files"]):
        found = 0
        # On NFS, only opening a file gives its present size.
        with contextlib.suppress(DamagedCheckpointError), staging.open(file.file) as opened:
            found = opened.size
        if found != file.size:
            sizes = f"the file has {found:,} bytes, not the {file.size:,} that were written"
            raise OSError(errno.EIO, sizes, f"{staging.location}/{file.file}")


def row_of(leaf: Leaf) -> list[Any]:
    """As the manifest lists an array."""
    place = (leaf.shard.whole, leaf.shard.offsets) if leaf.shard else ()
    return [leaf.key, leaf.dtype, leaf.shape, *place]


def _contents(region: Region, positions: list[int] | None) -> tuple[list[Any], list[bytes | Bytes]]:
    """One file's rows for the manifest, and its pieces."""
    layout = region.layout
    if layout not in _tables:
        rows = [row_of(layout.leaves[at]) for at in layout.order]
        _tables[layout] = rows, header_for(rows)
    rows, header = _tables[layout]
    if positions is None or len(positions) == len(rows):
        return rows, [header, region.memory]
    rows = [rows[position] for position in positions]
    data = [region.memory[slice(*layout.spans[layout.order[position]])] for position in positions]
    return rows, [header_for(rows), *data]
