"""What the writer of a storage does with a written checkpoint: judge it, commit it, prune the rest."""

import contextlib
import dataclasses
from collections.abc import Container
from typing import NamedTuple

from stepkeeper._base import log

from ._catalog import Catalog, CheckpointInfo, Checkpoints, last_sound_step
from ._divergence import account_of, find_divergence
from ._errors import CheckpointError
from ._format import MANIFEST_NAME, CheckpointFiles, Divergence, Manifest
from ._retention import Retention, Score, metrics_of_a_resave
from ._storage import LeaseLostError, Storage


class BestSoFar(NamedTuple):
    """What a run must know of the checkpoints' metrics. It crosses to the other ranks as JSON."""

    step: int | None = None  # of the best checkpoint
    score_to_beat: Score | None = None


class Committer:
    def __init__(self, storage: Storage, retention: Retention) -> None:
        self._storage, self._retention = storage, retention
        self._catalog = Catalog(storage)
        self._told_of: int | None = None  # the last sound step of the divergence that the user was told of
        self._has_made_room = False

    def survey(self) -> BestSoFar:
        """Read the directory anew, as a run does when it resumes."""
        self.forget()
        checkpoints = self._catalog.read_all()
        if checkpoints:
            self._tell_of(checkpoints[max(checkpoints)].diverged, checkpoints)
        return self._best_so_far(checkpoints)

    def forget(self) -> None:
        """Another writer may have changed the directory."""
        self._catalog = Catalog(self._storage)

    def newest_name(self, may_read: bool) -> str | None:
        if may_read and not self._catalog.has_read:
            self._catalog.read()
        return self._catalog.newest.folder.name if self._catalog.newest else None

    def commit(
        self, staging: CheckpointFiles, draft: Manifest, metrics: dict[str, float] | None, unsynced: list[str]
    ) -> BestSoFar:
        """Complete the manifest `draft`, commit `staging`, and delete what is no longer kept."""
        step = draft.step
        deciding = self._catalog.read_deciding(step)
        earlier = deciding or self._read_earlier()
        names = {tree.name for tree in draft.state}
        diverged = find_divergence(step, draft.not_finite or [], names, earlier)
        metrics = metrics_of_a_resave(step, metrics, earlier)
        draft = dataclasses.replace(draft, metrics=metrics, diverged=diverged)
        kept = self._retention.reasons_to_record(step, CheckpointInfo.of(staging, draft), earlier)
        manifest = dataclasses.replace(draft, kept=kept)
        staging.write_manifest(manifest)
        unsynced = [*unsynced, MANIFEST_NAME]
        if diverged and diverged.sound_step == step and step in earlier:  # it must not replace the sound one
            staging.sync(unsynced)
            aside = self._storage.set_aside(staging, step, "diverged").location
            log.warning(f"step {step:,} was saved again and had diverged, so that copy is {aside}")
            self._tell_of(diverged, earlier)
            return self._best_so_far(earlier)
        self._catalog.forget(step)  # a commit that fails may have replaced it all the same
        folder = self._storage.commit(staging, step, unsynced)
        checkpoints = earlier | {step: self._catalog.add(folder, manifest)}
        self._tell_of(diverged, checkpoints)
        # Parts are committed by whoever claims the folder next, who may be about to rewind.
        if not (draft.rescued and draft.ranks > 1):
            self._prune(checkpoints, has_listed=not deciding)
        return self._best_so_far(checkpoints)

    def prune_rescued(self) -> None:
        """Make up for the pruning that the commit of several ranks' rescue leaves out."""
        checkpoints = self._catalog.read()
        if checkpoints and checkpoints[max(checkpoints)].rescued:
            self._prune(checkpoints, has_listed=True)

    def abandon(self) -> None:
        """Clear away a try that failed. Its own error is the one to report."""
        with contextlib.suppress(CheckpointError):
            self._storage.recover()

    def make_room(self, is_lasting: bool) -> bool:
        """Delete one checkpoint from a full disk, and return whether there was one to spare."""
        with self._storage.tidying(), contextlib.suppress(LeaseLostError):
            checkpoints = self._read_earlier()
            spare = self._retention.spare(checkpoints, is_lasting)
            if spare and self._delete(spare[0], checkpoints):
                if is_lasting or not self._has_made_room:  # a tight disk must not warn at every save
                    log.warning(f"the disk is full, so step {spare[0]:,} was deleted to make room")
                self._has_made_room = True
                return True
        return False

    def _read_earlier(self) -> Checkpoints:
        """An old checkpoint that cannot be read is left alone, but nothing is judged without the newest."""
        checkpoints = self._catalog.read()
        sound_step = last_sound_step(checkpoints)
        for step, error in self._catalog.unreadable.items():
            if sound_step is None or step > sound_step:
                raise error
        return checkpoints

    def _prune(self, checkpoints: Checkpoints, has_listed: bool) -> None:
        for step, (folder, error) in self._catalog.damaged.items() if has_listed else ():
            with self._storage.tidying():
                if step not in checkpoints:  # a damaged one of this step has just been replaced
                    moved = self._storage.set_aside(folder, step, "damaged")
                    log.warning(error, moved_to=moved.name)
        surplus = self._retention.surplus(checkpoints)
        are_deleted = [self._delete(step, checkpoints) for step in surplus]
        if all(are_deleted) and self._catalog.may_skip_listing:
            self._catalog.narrow_to(self._retention.deciding(checkpoints).difference(surplus))
        if has_listed or not all(are_deleted):
            self._storage.recover()

    def _delete(self, step: int, checkpoints: Checkpoints) -> bool:
        self._catalog.forget(step)  # the user's files may come back under its name
        return self._storage.delete(checkpoints[step].folder, step, checkpoints[step].files)

    def _best_so_far(self, checkpoints: Checkpoints) -> BestSoFar:
        return BestSoFar(self._retention.best_step(checkpoints), self._retention.score_to_beat(checkpoints))

    def _tell_of(self, diverged: Divergence | None, steps: Container[int]) -> None:
        if diverged and diverged.sound_step != self._told_of:
            log.warning(f"training has diverged {account_of(diverged, steps, self._storage)}")
            self._told_of = diverged.sound_step
