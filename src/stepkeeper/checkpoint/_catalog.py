"""What the stored checkpoints say of themselves, as far as keeping and deleting them needs."""

from collections.abc import Iterable
from typing import NamedTuple

from stepkeeper._base import in_parallel

from ._errors import CheckpointError, DamagedCheckpointError
from ._format import CheckpointFiles, Divergence, KeepReason, Manifest, NotFinite, read_head
from ._storage import Storage


class CheckpointInfo(NamedTuple):
    """A manifest without its long lists. `kept` and `not_finite` are None in one of release 0.1."""

    folder: CheckpointFiles
    metrics: dict[str, float]
    kept: list[KeepReason] | None
    not_finite: list[NotFinite] | None
    diverged: Divergence | None
    rescued: bool = False
    files: list[str] | None = None  # known if this process wrote it

    @staticmethod
    def of(folder: CheckpointFiles, manifest: Manifest) -> CheckpointInfo:
        return CheckpointInfo(
            folder, manifest.metrics, manifest.kept, manifest.not_finite, manifest.diverged, manifest.rescued
        )


Checkpoints = dict[int, CheckpointInfo]  # in order of step


def last_sound_step(checkpoints: Checkpoints) -> int | None:
    return next((step for step in reversed(checkpoints) if not checkpoints[step].diverged), None)


def _listings_to_skip(count: int) -> int:
    """Listing a few checkpoints costs a fraction of a commit. Of many, it is spread over many commits."""
    return max(count - 50, 0) // 5


class Catalog:
    """Reads each manifest once, since an archive may hold thousands. Only a writer may keep it for long."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._known: Checkpoints = {}
        self._deciding: list[int] = []
        self._listings_to_skip = 0
        self.has_read = False
        # The checkpoints that the last `read` left out. One of a later format is in neither.
        self.damaged: dict[int, tuple[CheckpointFiles, str]] = {}
        self.unreadable: dict[int, OSError] = {}

    def read(self) -> Checkpoints:
        known: Checkpoints = {}
        self.damaged, self.unreadable = {}, {}
        vouched_for = {info.folder.name for info in self._known.values()}

        def read_one(step: int) -> None:
            try:
                known[step] = CheckpointInfo.of(folders[step], read_head(folders[step]))
            except DamagedCheckpointError as error:
                self.damaged[step] = folders[step], str(error)
            except CheckpointError:
                pass
            except OSError as error:
                self.unreadable[step] = error

        folders = self._storage.committed(vouched_for=vouched_for)
        known.update((step, self._known[step]) for step in folders if folders[step].name in vouched_for)
        unknown = [step for step in folders if step not in known]
        in_parallel(read_one, unknown, 8 if unknown and folders[unknown[0]].is_remote else 1)
        known = dict(sorted(known.items()))
        self._known, self.has_read = known, True
        # A bucket must be listed for each commit, and a request for each checkpoint would cost more anyway.
        is_remote = any(info.folder.is_remote for info in known.values())
        self._deciding, self._listings_to_skip = [], 0 if is_remote else _listings_to_skip(len(known))
        return known.copy()

    @property
    def may_skip_listing(self) -> bool:
        return self._listings_to_skip > 0

    def narrow_to(self, deciding: Iterable[int]) -> None:
        """Until the next `read`, no other checkpoints bear on what is kept."""
        self._deciding = sorted(deciding)

    def read_deciding(self, step: int) -> Checkpoints | None:
        """Those that bear on a commit of `step`, or None if it is time for a `read`."""
        deciding, self._deciding = self._deciding, []  # a commit that fails leaves them in doubt
        if not (deciding and self.may_skip_listing) or step <= deciding[-1]:
            return None
        if not all(each in self._known and self._known[each].folder.identity() for each in deciding):
            return None
        self._listings_to_skip -= 1
        return {each: self._known[each] for each in deciding}

    def read_all(self) -> Checkpoints:
        """`read`, for an answer that a checkpoint which cannot be read might change."""
        checkpoints = self.read()
        for error in self.unreadable.values():
            raise error
        return checkpoints

    @property
    def newest(self) -> CheckpointInfo | None:
        """As far as it knows."""
        return self._known[max(self._known)] if self._known else None

    def forget(self, step: int) -> None:
        self._known.pop(step, None)

    def add(self, folder: CheckpointFiles, manifest: Manifest) -> CheckpointInfo:
        files = [file.path for file in manifest.files]
        self._known[manifest.step] = CheckpointInfo.of(folder, manifest)._replace(files=files)
        return self._known[manifest.step]
