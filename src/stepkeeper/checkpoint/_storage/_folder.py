"""The directory of checkpoints. Every change is a rename, so a checkpoint is whole or absent.

step-N               committed
.partial-step-N.X    being written. No X is used twice: an NFS client may still resolve a name after a rename
.replaced-step-N     the earlier step-N while its successor moves in; it counts as long as that is absent
.deleting-step-N.X   being deleted
damaged-step-N, diverged-step-N, rewound-step-N   set aside, and never deleted
"""

import contextlib
import errno
import itertools
import json
import logging
import os
import re
import shutil
import stat
import uuid
from collections.abc import Container, Iterable, Iterator
from pathlib import Path

from stepkeeper._base._log import log
from stepkeeper._base._parallel import in_parallel
from stepkeeper.checkpoint._errors import CheckpointError, DamagedCheckpointError
from stepkeeper.checkpoint._format import _manifest
from stepkeeper.checkpoint._format._tensor_file import is_ours
from stepkeeper.checkpoint._storage._lease import Lease
from stepkeeper.coordinator._errors import describe

_SCHEME = re.compile(r"[a-z][a-z0-9+]+:")
_FOLDER = re.compile(r"(|\.partial-|\.replaced-|\.deleting-)step-(0|[1-9][0-9]*)(\.[0-9a-f]{32})?")

# What a file system answers that cannot sync a folder at all.
_NO_FOLDER_SYNC = (errno.EINVAL, errno.EBADF, errno.EOPNOTSUPP, errno.ENOSYS)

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
    except OSError as error:
        if error.errno not in _NO_FOLDER_SYNC or not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise
    finally:
        os.close(descriptor)


class FolderStorage:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        # Absolute, so that a later chdir cannot move it.
        self.path = Path(path).expanduser().absolute()
        # Path has folded "s3://bucket" into "s3:/bucket", and would make local folders of it.
        if scheme := next((part for part in self.path.parts if _SCHEME.fullmatch(part)), None):
            raise ValueError(
                f"checkpoints cannot be kept at {scheme}//...: mount the store as a file system that has "
                "atomic renames, or copy finished checkpoints there"
            )
        self.lease = Lease(self.path)
        self._has_warned = False

    def committed(self, above: int = -1, vouched_for: Container[str] = ()) -> dict[int, Path]:
        """Each checkpoint's folder, in order of step. The one definition of "committed".

        The folders whose names are in `vouched_for` are not opened.
        """
        while True:
            found: dict[int, Path] = {}
            for prefix, step, folder in self._folders():
                if step > above and (prefix == "" or (prefix == ".replaced-" and step not in found)):
                    identity = None if folder.name in vouched_for else identity_of(folder)
                    if folder.name in vouched_for or holds_a_checkpoint(folder):
                        found[step] = folder
                    elif identity is None or identity != identity_of(folder):
                        break  # the writer has moved it, and this listing may lack its successor
            else:
                return dict(sorted(found.items()))

    def being_written(self) -> list[tuple[int, Path]]:
        return [(step, folder) for prefix, step, folder in self._folders() if prefix == ".partial-"]

    def set_aside_as(self, why: str) -> list[Path]:
        return sorted(self.path.glob(f"{why}-step-*"))

    @property
    def is_claimed(self) -> bool:
        return self.lease.is_owned

    def claim(self) -> None:
        """Become the one writer, and finish whatever a killed one left half done."""
        try:
            missing = list(
                itertools.takewhile(lambda each: not each.exists(), [self.path, *self.path.parents])
            )
            self.path.mkdir(parents=True, exist_ok=True)
            sync(*(folder.parent for folder in missing))
            self.lease.acquire(self._discard_partial)
            self.recover()
        except BaseException as error:
            self.lease.release()
            if isinstance(error, OSError):
                error.add_note(f"Checkpoints cannot be written to {str(self.path)!r}.")
            raise

    def release(self) -> None:
        self.lease.release()

    def stage(self, step: int) -> Path:
        self.lease.check()
        staging = self.path / f".partial-step-{step}.{uuid.uuid4().hex}"
        staging.mkdir()
        return staging

    def commit(self, staging: Path, step: int, unsynced: Iterable[str]) -> Path:
        """Make `staging` durable, with its files `unsynced`, and then the checkpoint of `step`."""
        final, replaced = self.path / f"step-{step}", self.path / f".replaced-step-{step}"
        sync(*(staging / name for name in unsynced), staging)
        if _has_foreign_manifest(final) and not holds_a_checkpoint(final):
            raise CheckpointError(f"{str(final)!r} belongs to another program: move it away")
        # Asked first, since a checkpoint of a later format is refused, not replaced.
        old_files = _our_files(final) if final.is_dir() else None
        self.lease.check()
        if old_files is not None:
            if os.path.lexists(replaced):  # an earlier one that could not be deleted
                replaced = replaced.with_name(f"{replaced.name}.{uuid.uuid4().hex}")
            final.rename(replaced)
        staging.rename(final)
        sync(self.path)
        if old_files is not None:
            self.delete(replaced, step, old_files)
        return final

    def delete(self, folder: Path, step: int, files: Iterable[str] | None) -> bool:
        """Delete our files in `folder`, and return whether that worked. If not, `recover` tries again."""
        with self.tidying():
            names = _our_files(folder) if files is None else files
            self.lease.check()
            trash = folder.rename(self.path / f".deleting-step-{step}.{uuid.uuid4().hex}")
            sync(self.path)  # or a power cut could bring the folder back without its files
            self._empty(trash, step, names)
            return True
        return False

    def set_aside(self, folder: Path, step: int, why: str) -> Path:
        names = (f"{why}-step-{step}" + (f".{count}" if count else "") for count in itertools.count())
        target = next(self.path / name for name in names if not os.path.lexists(self.path / name))
        self.lease.check()
        folder.rename(target)
        sync(self.path)
        return target

    def recover(self) -> None:
        """Finish or undo whatever a failed or killed write left half done, as far as the disk allows."""
        folders = []
        with self.tidying():
            folders = [each for each in sorted(self._folders()) if each[0]]
        for prefix, step, folder in folders:
            with self.tidying():
                self.lease.check()
                if prefix == ".partial-":
                    shutil.rmtree(folder, ignore_errors=True)
                elif prefix == ".deleting-":
                    self._empty(folder, step, _our_files(folder))
                elif (self.path / f"step-{step}").exists():
                    self.delete(folder, step, None)
                else:
                    folder.rename(self.path / f"step-{step}")

    @contextlib.contextmanager
    def tidying(self) -> Iterator[None]:
        """For work that only frees room. Its failure loses nothing, so it must not fail a save."""
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                event = f"could not tidy {str(self.path)!r}; the next save tries again"
                log(logging.WARNING, event, error=describe(error))

    def _discard_partial(self) -> None:
        for _, folder in self.being_written():
            shutil.rmtree(folder, ignore_errors=True)

    def _folders(self) -> list[tuple[str, int, Path]]:
        try:
            names = os.listdir(self.path)
        except FileNotFoundError:
            return []
        matches = filter(None, map(_FOLDER.fullmatch, names))
        return [
            (match[1], int(match[2]), self.path / match[0]) for match in matches if match[1] or not match[3]
        ]

    def _empty(self, trash: Path, step: int, files: Iterable[str]) -> None:
        """Delete our files in `trash`. Any of the user's end up in step-N again."""
        if trash.is_symlink():
            return trash.unlink()
        for name in (*files, _manifest.NAME):
            (trash / name).unlink(missing_ok=True)
        left = list(trash.iterdir())
        # NFS keeps a deleted file under such a name until its last reader has closed it.
        users = [path for path in left if not path.name.startswith(".nfs")]
        for path in users:
            home = self.path / f"step-{step}"
            home.mkdir(exist_ok=True)
            name = path.name
            while os.path.lexists(home / name):
                name += "~"
            path.rename(home / name)
        if users == left:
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


def holds_a_checkpoint(folder: Path) -> bool:
    """False for a folder of the user's files. True for one that has lost its manifest, or everything."""
    try:
        if os.path.lexists(folder / _manifest.NAME) and not _has_foreign_manifest(folder):
            return True
        paths = list(folder.iterdir())
        return not paths or any(map(is_ours, paths))
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:
        return True  # whoever needs this one meets the error again, and the others are not held up by it
