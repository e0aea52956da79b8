"""The threads and tasks that a coordinator joins."""

import contextvars
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Generator, Iterable
from typing import Any

from stepkeeper.coordinator._latch import Latch

# How long `join` waits for a member that is registered but not started, as a task just handed to a
# task group is. One that is never started must not hang it.
START_WINDOW_SECS = 1.0

# The looper task that the calling code runs in, which must not wait for itself.
current_member: contextvars.ContextVar["Member | None"] = contextvars.ContextVar("member", default=None)

_pid = os.getpid()


class Member:
    """A looper's life as `join` sees it. The looper sets the two latches."""

    def __init__(self, owner: Any) -> None:
        self._owner = weakref.ref(owner)
        self._name = owner.name
        self.started = Latch()
        self.ended = Latch()
        self.pid = _pid
        self.ident: int | None = None  # of the thread that it runs on
        self.coroutine: Any = None  # what it awaits in, while it runs on an event loop

    @property
    def owner(self) -> Any:
        return self._owner()

    @property
    def name(self) -> str:
        return str(getattr(self.owner, "name", self._name))

    def begin(self) -> None:
        self.pid = _pid
        self.started.set()

    def is_running(self) -> bool:
        # A forked child has none of its parent's threads.
        return self.started.is_set and not self.ended.is_set and self.pid == _pid

    def is_caller(self) -> bool:
        return self.owner is threading.current_thread() or self is current_member.get()

    def watch(self) -> None:
        """Make sure that `ended` will be set."""

    def reap(self) -> None:
        """Wait out the last instant of a thread that has said it ended, so that `is_alive` is false."""
        if isinstance(thread := self.owner, threading.Thread) and thread.is_alive():
            thread.join()

    def whereabouts(self) -> str:
        frames = []
        awaited = self.coroutine
        while frame := getattr(awaited, "cr_frame", None) or getattr(awaited, "gi_frame", None):
            frames.append((frame, frame.f_lineno))
            awaited = getattr(awaited, "cr_await", None) or getattr(awaited, "gi_yieldfrom", None)
        if len(frames) < 2 and (top := sys._current_frames().get(self.ident or 0)):
            frames = list(traceback.walk_stack(top))[::-1]
        stack = "".join(traceback.StackSummary.extract(iter(frames)).format()).rstrip()
        return f"{self.name!r} is still running" + (f", at:\n{stack}" if stack else "")


class ForeignMember(Member):
    """A thread or process that does not say when it ends, so a helper thread joins it.

    `join` never waits in `Thread.join` itself: that cannot also wait for a stop, and before Python
    3.13 a Ctrl-C there marks a running thread as ended.
    """

    _watched = False

    def is_running(self) -> bool:
        thread = self.owner
        self.ident = getattr(thread, "ident", None)
        if self.ident is not None:
            self.started.set()
        return not self.ended.is_set and self.pid == _pid and thread is not None and thread.is_alive()

    def watch(self) -> None:
        if not self._watched:
            self._watched = True
            threading.Thread(target=self._join, name="stepkeeper-join", daemon=True).start()

    def _join(self) -> None:
        try:
            if (thread := self.owner) is not None:
                thread.join()
        finally:
            self.ended.set()


class Members:
    """Members by owner. One that nothing else refers to can never run again, and is forgotten."""

    def __init__(self) -> None:
        self._members: dict[int, tuple[Member, object]] = {}

    def add(self, member: Member) -> None:
        key, members = id(member.owner), self._members
        members.setdefault(key, (member, weakref.ref(member.owner, lambda _: members.pop(key, None))))

    def all(self) -> list[Member]:
        return [member for member, _ in self._members.copy().values()]


Wait = tuple[Latch, float | None, Latch | None]


def waits_to_join(
    members: Callable[[], Iterable[Member]], stop: Latch, grace_secs: float
) -> Generator[Wait, None, list[Member]]:
    """Yield each wait that a join must make, as arguments of `Latch.wait`; return who outlived the grace.

    Written once for `join` and `join_async`, which differ only in how they wait.
    """
    start_deadline = time.monotonic() + START_WINDOW_SECS
    deadline = None
    while True:
        # Listed again after every round: a member may register another before it ends.
        waited = False
        for member in members():
            while not member.ended.is_set and not member.is_caller():
                now = time.monotonic()
                if member.is_running():
                    if stop.is_set and deadline is None:
                        deadline = now + grace_secs
                    if deadline is not None and now >= deadline:
                        return [other for other in members() if other.is_running() and not other.is_caller()]
                    member.watch()
                    yield (
                        (member.ended, None, stop)
                        if deadline is None
                        else (member.ended, deadline - now, None)
                    )
                elif member.started.is_set or member.pid != _pid or stop.is_set or now >= start_deadline:
                    break
                else:
                    # In slices, since a foreign thread does not say when it starts.
                    yield member.started, 0.01, stop
                waited = True
            if member.ended.is_set and member.pid == _pid and not member.is_caller():
                member.reap()
        if not waited and not any(other.is_running() and not other.is_caller() for other in members()):
            return []


def _note_fork() -> None:
    global _pid
    _pid = os.getpid()


os.register_at_fork(after_in_child=_note_fork)
