"""Local working copies of some objects of a bucket: fetching them, and sending what has changed."""

import contextlib
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

from stepkeeper._base import in_parallel
from stepkeeper._buckets import Bucket, ConflictError, Listed, Version

_AT_ONCE = 8
_LARGE_BYTES = 256 << 10


class Mirror:
    """A key is a path relative to `root`. A file that goes missing here is not deleted there."""

    def __init__(self, bucket: Bucket, root: Path) -> None:
        self._bucket, self._root = bucket, root
        self.listed: dict[str, Listed] = {}  # as of the last listing of each folder
        self._versions: dict[str, Version] = {}  # of the objects that were fetched or sent
        self._states: dict[str, tuple[int, int]] = {}  # each file's size and time when it was fetched or sent
        self._doomed: set[str] = set()
        self._sending, self._listing = threading.Lock(), threading.Lock()

    def key_of(self, path: Path) -> str:
        return path.relative_to(self._root).as_posix()

    def look_at(self, *folders: Path) -> None:
        """List them. Of the root, only the objects right in it are listed."""

        def listing(folder: Path) -> dict[str, Listed]:
            if folder == self._root:
                return self._bucket.listing(is_deep=False)
            return self._bucket.listing(self.key_of(folder))

        doomed = self._doomed.copy()  # first, since a deletion may end during the listing
        for folder, found in zip(folders, in_parallel(listing, folders, _AT_ONCE), strict=True):
            with self._listing:
                doomed |= self._doomed
                others = {key: each for key, each in self.listed.items() if not self._is_in(key, folder)}
                self.listed = others | {key: each for key, each in found.items() if key not in doomed}

    def paths_below(self, folder: Path) -> list[Path]:
        return [self._root / key for key in self.listed if self._is_in(key, folder)]

    def fetch(self, paths: Iterable[Path]) -> None:
        """Those that are listed, unless the copy here is as new or newer."""

        def download(key: str) -> None:
            with contextlib.suppress(FileNotFoundError):  # it was deleted after the listing
                data, listed = self._bucket.read(key, is_large=wanted[key].size > _LARGE_BYTES)
                (path := self._root / key).parent.mkdir(parents=True, exist_ok=True)
                with self._sending:  # or half of it could be sent back
                    path.write_bytes(data)
                    self._versions[key], self._states[key] = listed.version, _state_of(path)

        wanted = {key: self.listed[key] for key in map(self.key_of, paths) if self._is_outdated(key)}
        in_parallel(download, list(wanted), _AT_ONCE)

    def assume_sent(self, path: Path) -> None:
        """If the object has the file's size, which settles it for a file that only grows."""
        key, state = self.key_of(path), _state_of(path)
        if key in self.listed and self.listed[key].size == state[0]:
            self._states[key] = state

    def doom(self, path: Path) -> None:
        """Have the next `send` delete that object, or those below it."""
        known = {*self.listed, *self._versions.copy()}
        keys = {key for key in known if key == self.key_of(path) or self._is_in(key, path)}
        with self._listing:
            self._doomed |= keys
            self.listed = {key: each for key, each in self.listed.items() if key not in keys}

    def send(self, paths: Iterable[Path], confirm: Callable[[], None]) -> None:
        """Upload those that have changed, and then delete. `confirm` raises unless we may still write."""

        def upload(path: Path) -> None:
            try:
                key, state, data = self.key_of(path), _state_of(path), path.read_bytes()
            except FileNotFoundError:
                return
            # The write is conditional, so that one which was given up cannot arrive later and undo it.
            try:
                self._versions[key] = self._bucket.write(key, data, self._versions.get(key, "nothing"))
            except ConflictError, FileNotFoundError:
                found = self._bucket.head(key)
                confirm()
                self._versions[key] = self._bucket.write(key, data, found.version if found else "nothing")
            self._states[key] = state

        with self._sending:
            changed = [path for path in paths if self._has_changed(path)]
            doomed = self._doomed.copy()
            if changed or doomed:
                confirm()
            in_parallel(upload, changed, _AT_ONCE)
            gone = [key for key in doomed if not (self._root / key).exists()]
            self._bucket.delete(gone)
            for key in gone:
                self._versions.pop(key, None)
                self._states.pop(key, None)
            self._doomed -= doomed

    def _is_in(self, key: str, folder: Path) -> bool:
        return "/" not in key if folder == self._root else key.startswith(f"{self.key_of(folder)}/")

    def _is_outdated(self, key: str) -> bool:
        if key not in self.listed or self._has_changed(self._root / key):
            return False
        return key not in self._versions or self._versions[key].stamp != self.listed[key].version.stamp

    def _has_changed(self, path: Path) -> bool:
        try:
            return _state_of(path) != self._states.get(self.key_of(path))
        except FileNotFoundError:
            return False


def _state_of(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
