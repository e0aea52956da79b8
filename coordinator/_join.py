"""One call of `join`: what to wait for next, and what to raise at the end."""

import math
import time
from collections.abc import Iterable, Iterator

from stepkeeper._base import Duration, Latch, add_notes, log, to_seconds

from ._members import Member, Members, current_member
from ._stop import Stop

# How long `join` waits for a member that is registered but not started, as a task just handed to a
# task group is. One that is never started must not hang it.
START_WINDOW_SECS = 1.0
SLICE_SECS = 0.01  # a plain thread does not say when it starts, nor any thread when it stops lingering
LAST_INSTANT_SECS = 0.02  # for a thread that has ended to be gone

# Whoever sent a signal is told what holds things up, once it has taken this long.
NOTICE_SECS = 5.0
LATE_SIGNAL_SECS = 0.25  # how often it looks for one after that

Wait = tuple[Latch, float | None, Latch | None]  # the arguments of `Latch.wait`


class Join:
    """Shared by `join` and `join_async`, which differ only in how they wait."""

    def __init__(self, stop: Stop, members: Members, given: Iterable[object] | None, grace: Duration) -> None:
        self._grace_secs = to_seconds(grace, "stop_grace_period_secs")
        self._given = list(given or ())  # `members` holds them weakly
        for thread in self._given:
            members.add(thread)
        self._stop = stop
        self._members = members
        self._start_deadline = time.monotonic() + START_WINDOW_SECS
        self._deadline: float | None = None
        self._notice_at = math.inf
        self._last_instant_secs = LAST_INSTANT_SECS
        self._settled: set[Member] = set()  # ended, or out of reach
        self._blocked: list[Member] = []

    def block_this_thread(self) -> None:
        """Leave out the tasks of this thread's event loop, which cannot end while it is blocked."""
        tasks = self._members.on_this_event_loop()
        self._blocked = [task for task in tasks if task is not current_member.get()]
        self._settled.update(self._blocked)
        if self._blocked and not self._stop.requested.is_set:
            raise RuntimeError(self._blocked_message())

    def waits(self) -> Iterator[Wait]:
        """Each wait to make, until every member has ended or the grace period is over."""
        # A member may start another just before it ends, so only a round with no news is the last.
        news = True
        while news and not self._is_overdue():
            news = False
            for member in self._others():
                if member in self._settled:
                    continue
                while wait := self._wait_for(member):
                    news = True
                    yield wait
                if member.started.is_set:
                    news = True
                    if not member.is_running():
                        self._settled.add(member)

    def conclude(self, ignore_live: bool) -> None:
        """Raise the first error, else the interruption, else an error about members that are left."""
        live = self._blocked
        if self._is_overdue():
            live = self._running()
            self._members.give_up_on([each for each in live if each not in self._blocked], self._grace_secs)
        notes = [member.whereabouts() for member in live]
        self._stop.end_join()
        advice = [self._blocked_message()] if self._blocked else []
        self._stop.raise_error(notes + advice)
        self._stop.interrupts.raise_deferred(notes)
        if live and ignore_live:
            log.info("coordinator stopped with threads still running", threads=_names(live))
        elif live:
            late = f"Coordinator stopped with threads still running: {_names(live)}"
            error = RuntimeError(self._blocked_message() if self._blocked else late)
            add_notes(error, notes)
            raise error

    def _wait_for(self, member: Member) -> Wait | None:
        stop = self._stop.requested
        if not self._is_live(member):
            may_start = not (member.started.is_set or member.ended.is_set or stop.is_set)
            in_time = time.monotonic() < self._start_deadline
            return (member.started, SLICE_SECS, stop) if may_start and in_time else None
        if stop.is_set and self._deadline is None:
            self._deadline = time.monotonic() + self._grace_secs
            self._notice_at = time.monotonic() + NOTICE_SECS
        if self._is_overdue():
            return None
        if time.monotonic() >= self._notice_at:
            self._give_notice()
        if not member.is_running():
            return Latch(), SLICE_SECS, None
        member.watch()
        if self._deadline is None:
            return member.ended, None, stop
        return member.ended, min(self._deadline, self._notice_at) - time.monotonic(), None

    def _give_notice(self) -> None:
        if not self._stop.interruption():
            self._notice_at = time.monotonic() + LATE_SIGNAL_SECS
            return
        self._notice_at = math.inf
        event = "waiting for threads to end (a second Ctrl-C quits)"
        log.warning(event, threads=_names(self._running()), grace_secs=self._grace_secs)

    def _is_overdue(self) -> bool:
        return self._deadline is not None and time.monotonic() >= self._deadline

    def _others(self) -> list[Member]:
        callbacks = self._stop.callbacks if self._stop.requested.is_set else []
        return self._members.others(callbacks)

    def _running(self) -> list[Member]:
        return [member for member in self._others() if self._is_live(member)]

    def _is_live(self, member: Member) -> bool:
        if member.is_running():
            return True
        lingers = member.started.is_set and member.lingers(self._last_instant_secs)
        if lingers:
            self._last_instant_secs = 0  # many such waits would add up to more than the grace period
        return lingers

    def _blocked_message(self) -> str:
        why = f"join() blocks the event loop that these tasks need in order to end: {_names(self._blocked)}"
        return f"{why}. Use `await coord.join_async()` or `async with coord:`."


def _names(members: list[Member]) -> str:
    return " ".join(member.name for member in members)
