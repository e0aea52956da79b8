"""What the checkpoints of a directory say of themselves, as far as keeping and deleting them needs."""

from pathlib import Path
from typing import NamedTuple

from stepkeeper.checkpoint._errors import CheckpointError, DamagedCheckpointError
from stepkeeper.checkpoint._format._manifest import Divergence, Kept, Manifest, NotFinite, read_head
from stepkeeper.checkpoint._storage._folder import Directory


class Summary(NamedTuple):
    """A manifest without its long lists. `kept` and `not_finite` are None in one of release 0.1."""

    folder: Path
    metrics: dict[str, float]
    kept: list[Kept] | None
    not_finite: list[NotFinite] | None
    diverged: Divergence | None
    files: list[str] | None = None  # known if this process wrote it

    @staticmethod
    def of(folder: Path, manifest: Manifest) -> "Summary":
        return Summary(folder, manifest.metrics, manifest.kept, manifest.not_finite, manifest.diverged)


Summaries = dict[int, Summary]  # in order of step


def last_sound_step(summaries: Summaries) -> int | None:
    return next((step for step in reversed(summaries) if not summaries[step].diverged), None)


class Catalog:
    """Reads each manifest once, since an archive may hold thousands. Only a writer may keep it for long."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._known: Summaries = {}
        # The checkpoints that the last `read` left out. One of a later format is in neither.
        self.damaged: dict[int, tuple[Path, str]] = {}
        self.unreadable: dict[int, OSError] = {}

    def read(self) -> Summaries:
        known, self.damaged, self.unreadable = {}, {}, {}
        vouched_for = {summary.folder.name for summary in self._known.values()}
        for step, folder in self._directory.committed(vouched_for=vouched_for).items():
            try:
                if folder.name in vouched_for:
                    known[step] = self._known[step]
                else:
                    known[step] = Summary.of(folder, read_head(folder))
            except DamagedCheckpointError as error:
                self.damaged[step] = folder, str(error)
            except CheckpointError:
                continue
            except OSError as error:
                self.unreadable[step] = error
        self._known = known
        return known.copy()

    def read_all(self) -> Summaries:
        """`read`, for an answer that a checkpoint which cannot be read might change."""
        summaries = self.read()
        for error in self.unreadable.values():
            raise error
        return summaries

    def forget(self, step: int) -> None:
        self._known.pop(step, None)

    def add(self, folder: Path, manifest: Manifest) -> Summary:
        files = [file.file for file in manifest.files]
        self._known[manifest.step] = Summary.of(folder, manifest)._replace(files=files)
        return self._known[manifest.step]
