"""The directory of checkpoints. Every change is a rename, so a checkpoint is whole or absent.

step-N             committed
.partial-step-N    being written
.replaced-step-N   the earlier step-N while its successor moves in; it counts as long as that is absent
.deleting-step-N   being deleted
damaged-step-N, rewound-step-N   set aside, and never deleted
"""

import itertools
import json
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from stepkeeper.checkpoint import _manifest
from stepkeeper.checkpoint._errors import CheckpointError, DamagedCheckpointError
from stepkeeper.checkpoint._parallel import in_parallel
from stepkeeper.checkpoint._tensor_file import is_ours

_SCHEME = re.compile(r"[a-z][a-z0-9+]+:")
_FOLDER = re.compile(r"(|\.partial-|\.replaced-|\.deleting-)step-(0|[1-9][0-9]*)")


Identity = tuple[int, int]


def identity_of(folder: Path) -> Identity | None:
    """Changes when a checkpoint is replaced or deleted."""
    try:
        status = folder.lstat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns


def sync(*paths: Path) -> None:
    """Make files and folders durable: all at once, so that they can share one flush of the disk."""
    in_parallel(_sync, paths, 8)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def take_lock(file: Path, guarded: Path, wait_secs: float = 0) -> Any:
    """Lock `file`, making its folders durably if they are missing.

    The system drops the lock with its holder, so a file left behind by a killed run means nothing.
    """
    import filelock  # slow to import, and readers need none

    missing = list(itertools.takewhile(lambda folder: not folder.exists(), file.parents))
    file.parent.mkdir(parents=True, exist_ok=True)
    sync(*(folder.parent for folder in missing))
    lock = filelock.FileLock(file, timeout=wait_secs, thread_local=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise CheckpointError(
            f"another run is writing to {str(guarded)!r}: stop it, or give this one its own directory"
        ) from None
    except KeyboardInterrupt:
        lock.release()
        raise
    return lock


class Directory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        # Absolute, so that a later chdir cannot move it.
        self.path = Path(path).expanduser().absolute()
        # Path has folded "s3://bucket" into "s3:/bucket", and would make local folders of it.
        if scheme := next((part for part in self.path.parts if _SCHEME.fullmatch(part)), None):
            raise ValueError(
                f"checkpoints cannot be kept at {scheme}//...: mount the store as a file system that has "
                "atomic renames, or copy finished checkpoints there"
            )
        self._lock: Any = None

    def committed(self, above: int = -1) -> dict[int, Path]:
        """Each checkpoint's folder, in order of step. The one definition of "committed"."""
        while True:
            found: dict[int, Path] = {}
            for prefix, step, folder in self._folders():
                if step > above and (prefix == "" or (prefix == ".replaced-" and step not in found)):
                    identity = identity_of(folder)
                    if _holds_a_checkpoint(folder):
                        found[step] = folder
                    elif identity is None or identity != identity_of(folder):
                        break  # the writer has moved it, and this listing may lack its successor
            else:
                return dict(sorted(found.items()))

    def set_aside_as(self, why: str) -> list[Path]:
        return sorted(self.path.glob(f"{why}-step-*"))

    @property
    def is_claimed(self) -> bool:
        return self._lock is not None and self._lock.is_locked  # it is not, in a forked child

    def claim(self) -> None:
        """Become the one writer, and finish whatever a killed one left half done."""
        lock = None
        try:
            lock = take_lock(self.path / ".lock", self.path)
            self.recover()
            self.stage(0).rmdir()
        except BaseException as error:
            if lock:
                lock.release()
            if isinstance(error, OSError):
                error.add_note(f"Checkpoints cannot be written to {str(self.path)!r}.")
            raise
        self._lock = lock

    def release(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            lock.release()

    def staging(self, step: int) -> Path:
        return self.path / f".partial-step-{step}"

    def stage(self, step: int) -> Path:
        self.discard(step)
        self.staging(step).mkdir()
        return self.staging(step)

    def discard(self, step: int) -> None:
        shutil.rmtree(self.staging(step), ignore_errors=True)

    def commit(self, step: int, unsynced: Iterable[str]) -> None:
        """Make the staged folder durable, with its files `unsynced`, and then the checkpoint of `step`."""
        staging = self.staging(step)
        final, replaced = self.path / f"step-{step}", self.path / f".replaced-step-{step}"
        sync(*(staging / name for name in unsynced), staging)
        if _has_foreign_manifest(final) and not _holds_a_checkpoint(final):
            raise CheckpointError(f"{str(final)!r} belongs to another program: move it away")
        # Asked first, since a checkpoint of a later format is refused, not replaced.
        old_files = _our_files(final) if final.is_dir() else None
        if old_files is not None:
            final.rename(replaced)
        staging.rename(final)
        sync(self.path)
        if old_files is not None:
            self._dispose(replaced, step, old_files)

    def delete(self, step: int, files: Iterable[str]) -> None:
        self._dispose(self.path / f"step-{step}", step, files)

    def set_aside(self, step: int, why: str) -> Path:
        names = (f"{why}-step-{step}" + (f".{count}" if count else "") for count in itertools.count())
        target = next(self.path / name for name in names if not os.path.lexists(self.path / name))
        (self.path / f"step-{step}").rename(target)
        sync(self.path)
        return target

    def _folders(self) -> list[tuple[str, int, Path]]:
        try:
            names = os.listdir(self.path)
        except FileNotFoundError:
            return []
        return [
            (match[1], int(match[2]), self.path / match[0])
            for match in map(_FOLDER.fullmatch, names)
            if match
        ]

    def recover(self) -> None:
        """Finish or undo whatever a failed or killed write left half done."""
        # Deletions first: disposing of a replaced folder uses their name.
        for prefix, step, folder in sorted(self._folders()):
            if prefix == ".partial-":
                self.discard(step)
            elif prefix == ".replaced-" and not (self.path / f"step-{step}").exists():
                folder.rename(self.path / f"step-{step}")
            elif prefix:
                self._dispose(folder, step, _our_files(folder))

    def _dispose(self, folder: Path, step: int, files: Iterable[str]) -> None:
        """Delete our files in `folder`. Any of the user's end up in step-N again."""
        trash = self.path / f".deleting-step-{step}"
        if folder != trash:
            folder.rename(trash)
            sync(self.path)  # or a power cut could bring the folder back without its files
        if trash.is_symlink():
            return trash.unlink()
        for name in (*files, _manifest.NAME):
            (trash / name).unlink(missing_ok=True)
        for foreign in list(trash.iterdir()):
            home = self.path / f"step-{step}"
            home.mkdir(exist_ok=True)
            name = foreign.name
            while os.path.lexists(home / name):
                name += "~"
            foreign.rename(home / name)
        trash.rmdir()


def _our_files(folder: Path) -> list[str]:
    try:
        return [file.file for file in _manifest.read_manifest(folder).files]
    except DamagedCheckpointError:
        return [path.name for path in folder.iterdir() if is_ours(path)]


def _has_foreign_manifest(folder: Path) -> bool:
    """Whole JSON that is nothing like ours. Damage cuts a manifest short, or changes a little of it."""
    try:
        descriptor, size = _manifest.open_inside(folder, _manifest.NAME)
        with open(descriptor, "rb") as file:
            start = file.read(100)
            if _manifest.FORMAT.encode() in start or size > _manifest.MAX_BYTES:
                return False
            content = json.loads(start + file.read())
    except (DamagedCheckpointError, ValueError, RecursionError):
        return False
    return isinstance(content, dict) and bool(content) and not {"checksum", "state"} <= content.keys()


def _holds_a_checkpoint(folder: Path) -> bool:
    """False for a folder of the user's files. True for one that has lost its manifest, or everything."""
    if os.path.lexists(folder / _manifest.NAME) and not _has_foreign_manifest(folder):
        return True
    try:
        paths = list(folder.iterdir())
        return not paths or any(map(is_ours, paths))
    except (FileNotFoundError, NotADirectoryError):
        return False
