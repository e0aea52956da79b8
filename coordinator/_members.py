"""The threads and tasks that a coordinator joins."""

import contextvars
import functools
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Iterable
from typing import Any

from stepkeeper._base import Latch, Thread

# The looper that the calling code runs in, which must not wait for itself.
current_member: contextvars.ContextVar[Member | None] = contextvars.ContextVar("member", default=None)

_pid = os.getpid()


class Member:
    """A thread or task as `join` sees it. A looper sets the two latches itself."""

    def __init__(self, owner: Any) -> None:
        self._owner = weakref.ref(owner)
        self._name = getattr(owner, "name", type(owner).__name__)
        self.started = Latch()
        self.ended = Latch()
        self.waited_secs = 0.0  # by the joins that gave up on it
        self.pid = _pid
        self.ident: int | None = None  # of the thread that it runs on
        self.coroutine: Any = None  # what it awaits in, while it runs on an event loop
        self.shield: Any = None  # the cancel scope around its `stop_loop`

    @property
    def owner(self) -> Any:
        return self._owner()

    @property
    def name(self) -> str:
        return str(getattr(self.owner, "name", self._name))

    def begin(self) -> None:
        self.pid = _pid
        self.started.set()

    def end(self) -> None:
        self.coroutine = None
        self.ended.set()

    def is_running(self) -> bool:
        # A forked child has none of its parent's threads.
        return self.started.is_set and not self.ended.is_set and self.pid == _pid

    def watch(self) -> None:
        """Make sure that `ended` will be set."""

    def lingers(self, secs: float) -> bool:
        """Whether a thread that has ended is still alive `secs` later, freeing its thread-locals say."""
        if not (isinstance(thread := self._owner(), threading.Thread) and thread.is_alive()):
            return False
        thread.join(secs)
        return thread.is_alive()

    def unshield(self) -> None:
        """Let a task group cancel its `stop_loop`. A scope may be changed only on its own thread."""
        if self.shield is not None and self.ident == threading.get_ident():
            self.shield.shield = False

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

    `join` never waits in `Thread.join` itself, which cannot also wait for a stop.
    """

    _watched = False

    def is_running(self) -> bool:
        thread = self.owner
        if thread is None or self.ended.is_set or self.pid != _pid:
            self.started.set()
            return False
        self.ident = getattr(thread, "ident", 0)
        if self.ident is None:
            return False
        # A thread has its ident an instant before it is alive, and is listed all the while.
        listed = not self.started.is_set and thread in threading.enumerate()
        alive = bool(thread.is_alive())
        if alive or not listed:
            self.started.set()
        return alive

    def watch(self) -> None:
        if not self._watched:
            Thread(self._join, name="stepkeeper-join").start()
            self._watched = True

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

    def add(self, owner: Any) -> None:
        member = getattr(owner, "_stepkeeper_member", None)
        if member is None and not (hasattr(owner, "is_alive") and hasattr(owner, "join")):
            raise TypeError(f"a coordinator joins threads; got {owner!r}")
        # Not a lambda: a KeyboardInterrupt that lands in a weak reference's callback is swallowed.
        forget = weakref.ref(owner, functools.partial(self._members.pop, id(owner)))
        self._members.setdefault(id(owner), (member or ForeignMember(owner), forget))

    def others(self, extra: list[Member]) -> list[Member]:
        """Every member and `extra`, except the one that is asking."""
        thread, looper = threading.current_thread(), current_member.get()
        found = [member for key, (member, _) in self._members.copy().items() if key != id(thread)]
        found += [member for member in extra if member.owner is not thread]
        return found if looper is None else [member for member in found if member is not looper]

    def on_this_event_loop(self) -> list[Member]:
        here, members = threading.get_ident(), [member for member, _ in self._members.copy().values()]
        return [each for each in members if each.coroutine and each.ident == here and each.is_running()]

    def give_up_on(self, members: Iterable[Member], waited_secs: float) -> None:
        """Have no later `join` wait for `members` a second time, nor their task group."""
        for member in members:
            member.waited_secs += waited_secs
            member.unshield()
            self._members.pop(id(member.owner), None)


def _note_fork() -> None:
    global _pid
    _pid = os.getpid()


os.register_at_fork(after_in_child=_note_fork)
