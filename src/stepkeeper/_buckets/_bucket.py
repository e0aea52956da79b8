"""The objects below one URL."""

import copy
import time
from collections.abc import Buffer, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import xxhash

from ._cloud import Upload
from ._connection import DOWNLOAD, SMALL, Connection, Patience

_SMALL_BYTES = 256 << 10
# An object of up to the usual size of a part goes up in one request. S3 takes no part below the least.
_LEAST_PART_BYTES, _PART_BYTES = 5 << 20, 8 << 20
_MOST_PARTS = 9_000  # S3 takes 10,000
_PARTS_AT_ONCE = 8
BYTES_IN_FLIGHT = _PARTS_AT_ONCE * _PART_BYTES  # of one upload
_COPY_WAIT_SECS, _COPY_POLL_SECS = 30.0, 0.2
# Each upload's metadata holds a hash of its own URL under this name, which a copy's does not match.
_MARK = "stepkeeper"


class Version(NamedTuple):
    """Of an object. S3 and Azure compare the e-tag, and Google the generation."""

    e_tag: str | None
    generation: str | None

    @property
    def stamp(self) -> str:
        """The e-tag, which some answers quote and others do not."""
        return (self.e_tag or "").strip('"')


class Listed(NamedTuple):
    size: int
    modified: float  # Unix time, by the store's clock
    version: Version


class Bucket:
    """Keys are relative to `url`. Every failure is an OSError, and FileNotFoundError only for an object."""

    def __init__(self, url: str) -> None:
        self.url = url
        scheme, _, bucket, *parts = url.split("/")
        self._prefix = "".join(f"{part}/" for part in parts)
        self._connection = Connection(scheme.removesuffix(":"), bucket)

    def __truediv__(self, folder: str) -> Bucket:
        """It shares this one's connection."""
        inner = copy.copy(self)
        inner.url, inner._prefix = f"{self.url}/{folder}", f"{self._prefix}{folder}/"
        return inner

    @property
    def parent(self) -> Bucket | None:
        if not self._prefix:
            return None
        outer = copy.copy(self)
        outer.url, _, name = self.url.rpartition("/")
        outer._prefix = self._prefix.removesuffix(f"{name}/")
        return outer

    @property
    def rewrite_secs(self) -> float:
        """The least time that should lie between two writes to one key."""
        return self._connection.cloud.rewrite_secs

    def give_up_after(self, secs: float) -> None:
        """From then on, every request on this connection raises TimeoutError, also one under way."""
        self._connection.deadline = time.monotonic() + secs

    def listing(self, folder: str = "", is_deep: bool = True) -> dict[str, Listed]:
        """The objects in `folder` and, if it `is_deep`, those below."""

        def send(obstore: Any, store: Any) -> Any:
            prefix = f"{self._prefix}{folder}".rstrip("/") or None
            if is_deep:
                return obstore.list(store, prefix).collect()
            return obstore.list_with_delimiter(store, prefix)["objects"]

        found = self._connection.request("list", f"{self.url}/{folder}".rstrip("/"), send)
        inside = (each for each in found if each["path"].startswith(self._prefix))
        return {each["path"].removeprefix(self._prefix): _listed(each) for each in inside}

    def head(self, key: str) -> Listed | None:
        try:
            return _listed(self._call("read", "head", key))
        except FileNotFoundError:
            return None

    def read(self, key: str, is_large: bool = False) -> tuple[bytes, Listed]:
        def send(obstore: Any, store: Any) -> tuple[bytes, Listed]:
            result = obstore.get(store, self._prefix + key)
            listed = _listed(result.meta)
            return bytes(result.buffer()), listed

        return self._connection.request("read", f"{self.url}/{key}", send, DOWNLOAD if is_large else SMALL)

    def read_range(self, key: str, start: int, end: int) -> memoryview:
        return memoryview(self._call("read", "get_range", key, start=start, end=end, patience=DOWNLOAD))

    def write(self, key: str, data: bytes, over: Version | Literal["nothing"] | None = None) -> Version:
        """With `over`, raises ConflictError unless that is what the key holds now."""
        mode: Any = "create" if over == "nothing" else None
        if isinstance(over, Version):
            mode = {"e_tag": over.e_tag, "version": over.generation}
            mode = {name: value for name, value in mode.items() if value}
        patience = self._connection.patience_for_upload() if len(data) > _SMALL_BYTES else SMALL
        return _version(
            self._call("write", "put", key, data, mode=mode, use_multipart=False, patience=patience)
        )

    def upload(self, key: str, pieces: Iterable[Buffer], size: int, expected_secs: float = 0) -> Version:
        """Marks it for `was_uploaded_here`, and copies no piece. `expected_secs` is of one part."""
        options = {
            "attributes": {_MARK: self._mark(key)},
            "use_multipart": size > _PART_BYTES,
            "chunk_size": max(
                _LEAST_PART_BYTES, min(size // _PARTS_AT_ONCE, _PART_BYTES), size // _MOST_PARTS
            ),
            "max_concurrency": _PARTS_AT_ONCE,
        }
        start, patience = time.monotonic(), self._connection.patience_for_upload(expected_secs)
        answer = self._call("write", "put", key, pieces, patience=patience, **options)
        if size > BYTES_IN_FLIGHT:
            self._connection.note_large_upload(time.monotonic() - start)
        return _version(answer)

    def was_uploaded_here(self, key: str) -> bool:
        """False for an object that another program wrote, or that was copied from another key."""
        try:
            result = self._call("read", "get", key, options={"head": True})
        except FileNotFoundError:
            return False
        return self._mark(key) in result.attributes.values()

    def copy(self, key: str, target: str, is_large: bool = False) -> None:
        """On the server."""
        try:
            patience = self._connection.patience_for_upload() if is_large else SMALL
            self._call("copy", "copy", key, self._prefix + target, patience=patience)
        except ConnectionError, TimeoutError:
            raise
        except OSError:
            self._call("read", "head", key)  # not every store answers 404 for a missing source
            raise
        deadline = time.monotonic() + _COPY_WAIT_SECS
        # Azure may answer while the target is still empty.
        while self._connection.cloud.copies_in_background and (found := self.head(target)) and not found.size:
            if time.monotonic() > deadline:
                raise TimeoutError(f"the copy to {self.url}/{target} has not ended")
            time.sleep(_COPY_POLL_SECS)

    def delete(self, keys: Sequence[str]) -> None:
        """A missing object is no error."""

        def send(obstore: Any, store: Any) -> None:
            obstore.delete(store, [self._prefix + key for key in keys])

        if not keys:
            return
        try:
            self._connection.request("delete", f"{self.url}/{keys[0]}", send)
        except FileNotFoundError:
            if len(keys) > 1:  # the store may have stopped at the missing one
                for key in keys:
                    self.delete([key])

    def unfinished_uploads(self) -> list[Upload]:
        uploads = self._connection.cloud.unfinished_uploads(self._prefix)
        return [each._replace(key=each.key.removeprefix(self._prefix)) for each in uploads]

    def _mark(self, key: str) -> str:
        return xxhash.xxh3_64_hexdigest(f"{self.url}/{key}".encode())

    def _call(
        self, action: str, name: str, key: str, *args: Any, patience: Patience = SMALL, **options: Any
    ) -> Any:
        def send(obstore: Any, store: Any) -> Any:
            return getattr(obstore, name)(store, self._prefix + key, *args, **options)

        return self._connection.request(action, f"{self.url}/{key}", send, patience)


def _version(answer: dict[str, Any]) -> Version:
    return Version(answer["e_tag"], answer["version"])


def _listed(answer: dict[str, Any]) -> Listed:
    return Listed(answer["size"], answer["last_modified"].timestamp(), _version(answer))
