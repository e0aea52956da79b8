"""From a snapshot to a committed checkpoint, on one rank or many."""

import contextlib
import logging
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import xxhash

from stepkeeper.checkpoint import _manifest
from stepkeeper.checkpoint._arena import Bytes, Layout, Region
from stepkeeper.checkpoint._directory import Directory, sync
from stepkeeper.checkpoint._errors import CheckpointError, DamagedCheckpointError
from stepkeeper.checkpoint._manifest import File, Manifest, Tree
from stepkeeper.checkpoint._retention import Retention
from stepkeeper.checkpoint._sharing import Assignment, Inventory, assign, file_stems, merge_trees
from stepkeeper.checkpoint._tensor_file import header_for, write_files
from stepkeeper.coordinator._log import log
from stepkeeper.coordinator._team import Team


@dataclass
class Snapshot:
    """A copy of the state at one step, which training can no longer change."""

    step: int
    metrics: dict[str, float]
    trees: dict[str, Any]
    regions: dict[str, Region]
    wait_for_gpus: Callable[[], None]  # until then the regions lack what is on its way from a GPU
    # Called on the writer's thread, to make durable whatever must be so before this checkpoint counts.
    before_commit: Callable[[], object] | None = None

    @property
    def nbytes(self) -> int:
        return sum(region.layout.nbytes for region in self.regions.values())


class Writer:
    """Every rank writes its files. Rank 0, which holds the directory, commits and applies retention."""

    def __init__(self, directory: Directory, retention: Retention, team: Team) -> None:
        self._directory = directory
        self._retention = retention
        self._team = team
        # Remembered, because building or parsing these for thousands of arrays would hold the GIL.
        self._tables: weakref.WeakKeyDictionary[Layout, tuple[list[Any], bytes]] = weakref.WeakKeyDictionary()
        self._known: dict[tuple[int, int], tuple[dict[str, float], list[str]]] = {}

    def write(self, snapshot: Snapshot) -> None:
        try:
            assignments = self._team.agree(
                "write",
                lambda: [snapshot.step, self._inventory(snapshot)],
                lambda each: self._begin(snapshot, each),
                scatter=True,
            )
            self._team.agree(
                "write",
                lambda: [
                    self._write_part(snapshot, [Assignment(*each) for each in assignments]),
                    snapshot.trees,
                ],
                lambda parts: self._commit(snapshot, parts),
            )
        except BaseException:
            if self._team.rank == 0:
                with contextlib.suppress(OSError):  # the first error is the one to report
                    self._directory.recover()
            raise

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

    def _begin(self, snapshot: Snapshot, proposals: list[Any]) -> list[list[Assignment]]:
        steps = [step for step, _ in proposals]
        if len(set(steps)) > 1:
            raise CheckpointError(f"the ranks are saving different steps: {steps}")
        self._directory.stage(snapshot.step)
        if self._team.size > 1:
            return assign([inventory for _, inventory in proposals])
        stems = file_stems(snapshot.regions)
        return [[Assignment(f"{stem}.safetensors", name, None, None) for name, stem in stems.items()]]

    def _write_part(self, snapshot: Snapshot, assignments: list[Assignment]) -> list[dict[str, Any]]:
        staging = self._directory.staging(snapshot.step)
        contents = [self._contents(snapshot.regions[each.name], each.positions) for each in assignments]
        checksums = write_files(
            {staging / each.file: pieces for each, (_, pieces) in zip(assignments, contents, strict=True)}
        )
        if self._team.size > 1:  # a lone rank syncs its files together with the manifest
            sync(*(staging / each.file for each in assignments))
        if snapshot.before_commit:
            snapshot.before_commit()
        return [
            vars(File(each.file, each.name, each.ranks, sum(map(len, pieces)), sums, rows))
            for each, (rows, pieces), sums in zip(assignments, contents, checksums, strict=True)
        ]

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

    def _commit(self, snapshot: Snapshot, parts: list[Any]) -> None:
        files = [File(**file) for own, _ in parts for file in own]
        trees = [Tree(*each) for each in merge_trees([own for _, own in parts])]
        manifest = Manifest(snapshot.step, time.time(), len(parts), snapshot.metrics, files, trees)
        (self._directory.staging(snapshot.step) / _manifest.NAME).write_bytes(manifest.to_bytes())
        unsynced = [file.file for file in files] if self._team.size == 1 else []
        self._directory.commit(snapshot.step, [*unsynced, _manifest.NAME])
        self._apply_retention(manifest)

    def _apply_retention(self, newest: Manifest) -> None:
        if self._retention.keep is None:
            return
        known = {}
        for step, folder in self._directory.committed().items():
            identity = step, folder.stat().st_ino
            try:
                if identity not in self._known or step == newest.step:
                    manifest = newest if step == newest.step else _manifest.read_manifest(folder)
                    self._known[identity] = manifest.metrics, [file.file for file in manifest.files]
                known[identity] = self._known[identity]
            except DamagedCheckpointError as error:
                log(logging.WARNING, str(error), moved_to=self._directory.set_aside(step, "damaged").name)
            except CheckpointError:
                continue  # of a later format, and so not ours to delete
        self._known = known
        by_step = {step: facts for (step, _), facts in known.items()}
        for step in self._retention.surplus({step: metrics for step, (metrics, _) in by_step.items()}):
            self._directory.delete(step, by_step[step][1])
