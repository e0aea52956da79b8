"""The ranks' channel, on any key-value store: one ordered stream of messages, and parcels."""

import itertools
import json
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from stepkeeper._base import first_few, log
from stepkeeper.coordinator import RankError

# torch's TCPStore refuses a value past 8 MiB.
_PART_BYTES = 4 << 20
_PATIENCE_SECS = 30
_MOST_NAMED = 16


class Store(Protocol):
    """The part of `torch.distributed.Store` that the ranks need."""

    def set(self, key: str, value: bytes, /) -> None: ...

    def get(self, key: str, /) -> bytes:
        """Blocks until the key is set, and meanwhile blocks every other thread's use of this client."""

    def add(self, key: str, amount: int, /) -> int: ...

    def check(self, keys: list[str], /) -> bool: ...

    def delete_key(self, key: str, /) -> object:
        """What it returns means nothing: a FileStore says True for a missing key too."""


Connect = Callable[[], Store]  # each call gives a client of its own


class Channel:
    """One rank's view. All keys lie under a name that is new with each attempt, so no old one is read."""

    def __init__(self, connect: Connect, attempt: str) -> None:
        self._connect = connect  # this may be the only reference to the store's server
        self._store, self._listening = connect(), connect()
        self._prefix = f"stepkeeper/{attempt}/"
        self.messages_read = 0
        self._messages_deleted = 0

    def count(self, name: str, amount: int = 1) -> int:
        return self._store.add(self._prefix + name, amount)

    def forget(self, name: str) -> None:
        self._store.delete_key(self._prefix + name)

    def has(self, name: str) -> bool:
        return self._store.check([self._prefix + name])

    def post(self, *message: Any) -> int:
        """Add a small message to the stream that every rank reads, all in one order. Returns its number."""
        number = self.count("messages")
        self._write(number, message)
        return number

    def post_past_gaps(self, *message: Any) -> None:
        """`post`, past the gap that a rank leaves if it dies between taking a number and writing its message.

        A message that is only late may be lost too, so this is for ending the attempt.
        """
        for number in range(self.messages_read + 1, self.post(*message)):
            if not self.has(f"message/{number}"):
                self._write(number, ("gap",))

    def next_message(self) -> Any:
        """Blocks. For one thread only."""
        message = self._listening.get(f"{self._prefix}message/{self.messages_read + 1}")
        self.messages_read += 1
        return json.loads(message)

    def delete_messages(self, through: int) -> None:
        """Drop messages that every rank has read. For one rank, and one thread at a time."""
        first, self._messages_deleted = self._messages_deleted + 1, max(self._messages_deleted, through)
        for number in range(first, through + 1):
            self.forget(f"message/{number}")

    def put(self, name: str, value: Any) -> None:
        """Leave a parcel of any size, for one `take`."""
        data = json.dumps(value).encode()
        for part, start in enumerate(range(0, len(data) + 1, _PART_BYTES)):
            self._store.set(f"{self._prefix}{name}/{part}", data[start : start + _PART_BYTES])

    def has_parcel(self, name: str) -> bool:
        return self.has(f"{name}/0")

    def take(self, name: str) -> Any:
        data = b""
        for part in itertools.count():
            data += self._store.get(f"{self._prefix}{name}/{part}")
            self.forget(f"{name}/{part}")
            if len(data) < (part + 1) * _PART_BYTES:
                break
        return json.loads(data)

    def _write(self, number: int, message: tuple[Any, ...]) -> None:
        self._store.set(f"{self._prefix}message/{number}", json.dumps(message).encode())


def name_attempt(store: Store, rank: int, size: int, timeout_secs: float) -> str:
    """A name that all ranks of this attempt share, and no earlier attempt did.

    Keys outlive a restart, and launchers can disagree on its number. So each rank leaves a random word,
    and trusts only the answer to that word.
    """
    word = uuid.uuid4().hex
    if rank:
        store.set(f"stepkeeper/hello/{rank}", word.encode())
        _poll(lambda: [] if store.check([f"stepkeeper/answer/{word}"]) else [0], timeout_secs)
        name = store.get(f"stepkeeper/answer/{word}").decode()
        store.delete_key(f"stepkeeper/answer/{word}")
        store.set(f"stepkeeper/{name}/here/{rank}", b"1")
        _poll(lambda: [] if store.check([f"stepkeeper/{name}/begin"]) else [0], timeout_secs)
        return name
    absent: dict[int, bytes | None] = dict.fromkeys(range(1, size))

    def answer() -> list[int]:
        for other, answered in list(absent.items()):
            hello = f"stepkeeper/hello/{other}"
            if store.check([here := f"stepkeeper/{word}/here/{other}"]):
                store.delete_key(here)
                del absent[other]
            elif store.check([hello]) and (heard := store.get(hello)) != answered:
                store.set(f"stepkeeper/answer/{heard.decode()}", word.encode())
                absent[other] = heard
        return list(absent)

    _poll(answer, timeout_secs)
    store.set(f"stepkeeper/{word}/begin", b"1")
    return word


def _poll(absent: Callable[[], list[int]], timeout_secs: float) -> None:
    start, warned = time.monotonic(), False
    while ranks := absent():
        waited = time.monotonic() - start
        why = f"{name_ranks(ranks)} to enter the Run: under torch.distributed, every rank must"
        if waited > timeout_secs:
            raise RankError(f"waited {timeout_secs:g} s for {why}")
        if waited > _PATIENCE_SECS and not warned:
            warned = True
            log.warning(f"waiting for {why}")
        time.sleep(min(0.002 + waited / 10, 1))


def by_ranks(texts: Mapping[int, str]) -> str:
    """Each text once, after the ranks that it is true of."""
    ranks = defaultdict(list)
    for rank, text in texts.items():
        ranks[text].append(rank)
    return "; ".join(f"{name_ranks(each)}: {text}" for text, each in ranks.items())


def name_ranks(ranks: list[int]) -> str:
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f"{noun} {first_few(list(map(str, ranks)), _MOST_NAMED)}"
