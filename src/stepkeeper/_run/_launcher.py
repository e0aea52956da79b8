"""A run's side of `stepkeeper launch`: it hands over its snapshots' memory, and says how far it is."""

import mmap
import os
import socket
import sys
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from stepkeeper._base import anonymous_file, in_forked_child
from stepkeeper._buckets import cloud_variables
from stepkeeper._history import RunFolder, TimeSplit
from stepkeeper._loop import StepCounters
from stepkeeper.checkpoint import Retention, SharedMemory

if TYPE_CHECKING:
    from stepkeeper._starter import Channel

# Holds the name of the launcher's socket, in Linux's abstract namespace.
LAUNCHER_VARIABLE = "STEPKEEPER_LAUNCHER"
STEP_BYTES = 8


class Hello(NamedTuple):
    """It comes with the descriptor of the step count, and then those of each `SharedMemory`."""

    folder: str | None  # a path or a URL
    environment: dict[str, int]
    deadline: float | None  # of the time limit, on the monotonic clock
    scratch: Path | None  # of a run in a bucket, which the launcher removes in the end
    cloud_variables: dict[str, str]  # for that bucket, since the program may have set them itself


class Welcome(NamedTuple):
    """It comes once all that can be rescued is written."""

    is_restart: bool  # an earlier start of the program has entered that folder
    deadline: float | None  # the one that it had
    launcher_pid: int | None = None  # if it starts the program again after a crash


class Entered(NamedTuple):
    rank: int
    ranks: int
    attempt: int | None  # these three only of a run with a folder
    retention: Retention | None
    rescue_place: str | None
    claim_token: str


class Sharing(NamedTuple):
    """A snapshot is about to be sealed."""

    split: TimeSplit


class Left(NamedTuple):
    """The block was left in order, so there is nothing to rescue."""

    ending: str  # its kind


def digest_of_environment(environment: Mapping[str, str]) -> dict[str, int]:
    return {name: zlib.crc32(os.fsencode(value)) for name, value in environment.items()}


class MirroredCounters(StepCounters):
    """They copy the step count to where the launcher can read it after a kill."""

    __slots__ = ("_mirror", "_step")

    def __init__(self) -> None:
        self._step = 0
        self.mirror_to(bytearray(STEP_BYTES))
        super().__init__()

    @property
    def step(self) -> int:
        return self._step

    @step.setter
    def step(self, step: int) -> None:
        self._step = self._mirror[0] = step

    def mirror_to(self, memory: bytearray | mmap.mmap) -> None:
        self._mirror = memoryview(memory).cast("q")
        self._mirror[0] = self._step


def new_counters() -> StepCounters:
    return MirroredCounters() if os.environ.get(LAUNCHER_VARIABLE) else StepCounters()


class LauncherLink:
    def __init__(self, channel: Channel, counters: MirroredCounters) -> None:
        self._channel, self._counters = channel, counters
        self.memories = [SharedMemory.create(), SharedMemory.create()]
        in_forked_child.subscribe(self.close)  # the launcher learns of a death when the channel closes

    @staticmethod
    def connect(counters: StepCounters) -> LauncherLink | None:
        """None if there is no launcher, as in a job that has only inherited its variable."""
        if not isinstance(counters, MirroredCounters):
            return None
        from stepkeeper._starter import Channel  # imported late: it needs Linux

        end = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        channel = Channel(end)
        is_connected = end.connect_ex("\0" + os.environ.get(LAUNCHER_VARIABLE, "")) == 0
        if is_connected and channel.peer()[1] == os.geteuid():
            return LauncherLink(channel, counters)
        channel.close()
        return None

    def greet(self, folder: RunFolder | None, deadline: float | None) -> Welcome:
        # The starter is loaded under another name, so its recorder is known only by this method.
        for finder in sys.meta_path.copy():
            getattr(finder, "note_stepkeeper_run", lambda: None)()
        with open(anonymous_file("stepkeeper-step"), "r+b") as count:
            count.truncate(STEP_BYTES)
            self._counters.mirror_to(mmap.mmap(count.fileno(), STEP_BYTES, trackfd=False))
            descriptors = [count.fileno(), *(each for memory in self.memories for each in memory.descriptors)]
            location = folder.location if folder else None
            hello = Hello(location, digest_of_environment(os.environ), deadline, None, {})
            if folder and folder.is_remote:
                hello = hello._replace(scratch=folder.path, cloud_variables=cloud_variables())
            is_sent = self._channel.send(hello, descriptors)
        return (is_sent and self._channel.receive()) or Welcome(False, None)

    def send(self, message: Entered | Left) -> None:
        self._channel.send(message)

    def note_sharing(self, split: TimeSplit) -> None:
        self._channel.send(Sharing(split))

    def close(self) -> None:
        self._counters.mirror_to(bytearray(STEP_BYTES))
        self._channel.close()
        self.memories.clear()
