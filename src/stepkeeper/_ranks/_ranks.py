"""A team of several processes, which agree through a key-value store and never through collectives.

On each rank one thread reads the channel's messages, so a rank answers even while it trains or is stuck.

A meeting is called as JAX agrees on a preemption step. A rank posts a notice. Each listener pauses its own
training thread at its next boundary and reports how far it is. The meeting is one past the furthest, which
nobody can have passed. No rank waits on another's training thread for that, so a collective cannot block it.
"""

import contextlib
import functools
import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from stepkeeper._base import Latch, Thread, add_notes, describe
from stepkeeper.coordinator import RankError, StopReason

from ._channel import Channel, Connect, by_ranks, name_attempt, name_ranks
from ._heartbeat import Heartbeat
from ._team import UNEVEN_ADVICE, Decide, Propose, Team, TrainingThread

# After a failure: how long the ranks have to answer, and then to come out of their step by themselves.
ROLL_CALL_SECS = 3.0
UNWIND_SECS = 10.0
# How long the ranks wait for one another to enter: as long as torch.distributed waits for a collective.
ENTRY_SECS = 1800.0
# A rank that has waited this long at a meeting has the others look whether they have gone past it.
LATE_SECS = 1.0

_YES, _NO = 1, 2
_UNEVEN = "the ranks are out of step"


class _Slot(Latch):
    """A message that a thread waits for, whichever of the two comes first."""

    value: Any = None


class Ranks(Team):
    def __init__(
        self, connect: Connect, rank: int, size: int, training: TrainingThread, silence_secs: float
    ) -> None:
        super().__init__()
        self.rank, self.size, self._training = rank, size, training
        self._channel = Channel(connect, name_attempt(connect(), rank, size, ENTRY_SECS))
        self._turns: Counter[str] = Counter()
        self._slots: dict[tuple[str, str], _Slot] = {}
        self._tidying = threading.Lock()
        self._round = 0  # of calling a meeting
        self._called_round = -1
        self._released = Latch(is_set=True)  # unset while the training thread is to be paused
        self._meetings: list[int] = []
        self._failed, self._left = Latch(), Latch()
        self._heartbeat = Heartbeat(self._channel, rank, size, silence_secs, self._announce, self._lose_store)
        self._listener = Thread(self._listen, name="stepkeeper-ranks")
        self._listener.start()

    def agree(
        self, topic: str, propose: Propose, decide: Decide, *, scatter: bool = False, prompt: bool = False
    ) -> Any:
        return self._agree(topic, propose, decide, scatter, prompt, steps=None)

    def meet(self, proposal: Any, merge: Decide, prompt: bool, checks_steps: bool) -> Any:
        steps = self.progress().steps if checks_steps else None
        return self._agree("meet", lambda: proposal, merge, False, prompt, steps)

    def _agree(
        self, topic: str, propose: Propose, decide: Decide, scatter: bool, prompt: bool, steps: int | None
    ) -> Any:
        self._turns[topic] += 1
        name, channel = f"{topic}/{self._turns[topic]}", self._channel
        timeout = self._heartbeat.timeout_secs if prompt else None
        proposal, own_error = _outcome(propose, self.rank)
        with self._using_store():
            channel.put(f"{name}/from/{self.rank}", [channel.messages_read, proposal])
            if (arrivals := channel.count(name)) == self.size:
                channel.post("proposed", name)
        if arrivals == 1 and steps is not None:
            self._tell_if_kept_waiting(name, steps)
        if self.rank == 0:
            self._await("proposed", name, timeout)
            own_error = self._decide(name, decide, scatter) or own_error
        decision = self._await("decided", name, timeout)
        if "error" in decision:
            raise own_error or RankError(decision["error"])
        with self._using_store():
            return channel.take(f"{name}/to/{self.rank}") if scatter else decision["value"]

    def raise_alarm(self) -> None:
        if self._channel.count("alarm") == 1:
            self._channel.post("alarm")

    def all_reach(self, point: str) -> bool:
        channel = self._channel
        here, judges, answer, done = (f"reach/{point}/{key}" for key in ("here", "judges", "answer", "done"))
        with self._using_store():
            channel.count(here)
            _soon(lambda: channel.count(here, 0) >= self.size or channel.count(answer, 0) > 0)
            # One rank answers for all, or one that comes just as another gives up would see it differently.
            if channel.count(judges) == 1:
                channel.count(answer, _YES if channel.count(here, 0) >= self.size else _NO)
            _soon(lambda: channel.count(answer, 0) > 0)
            have_all = channel.count(answer, 0) == _YES
            if channel.count(done) == self.size:
                for key in (here, judges, answer, done):
                    channel.forget(key)
        return have_all

    def call_meeting(self) -> bool:
        # The round is read first: if it ends meanwhile, its meeting is still ahead of us.
        current = self._round
        if current != self._called_round and not self.meeting_ahead():
            self._called_round = current
            with self._using_store():
                if self._channel.count(f"call/{current}") == 1:
                    self._channel.post("notice", current)
        return False

    def meeting_due(self, boundary: int) -> bool:
        self._released.wait(None, self._failed)
        if self._failed.is_set:
            raise RankError(self.verdict)
        due = False
        while self._meetings and self._meetings[0] <= boundary:
            due = bool(self._meetings.pop(0))
        return due

    def meeting_ahead(self) -> bool:
        return not self._released.is_set or bool(self._meetings) or self._failed.is_set

    def leave(self, error: BaseException | None) -> None:
        try:
            if error is None:
                self.decide("leave", lambda: None)
            else:
                own = f"rank {self.rank} failed: {describe(error):.2000}"
                self._announce(own)
                if self._failed.wait(2 * ROLL_CALL_SECS) and self.verdict not in (own, str(error)):
                    add_notes(error, [self.verdict])
        finally:
            self._left.set()
            self._heartbeat.stop()
            self._listener.join(1)
            self._leave_last()

    def _decide(self, name: str, decide: Callable[[list[Any]], Any], scatter: bool) -> BaseException | None:
        """On rank 0. Returns the error of `decide`, if it raised."""
        channel = self._channel
        with self._using_store():
            parcels = [channel.take(f"{name}/from/{rank}") for rank in range(self.size)]
            read, proposals = zip(*parcels, strict=True)
            channel.forget(name)
        decision, error = next((each for each in proposals if "error" in each), None), None
        if decision is None:
            decision, error = _outcome(lambda: decide([each["value"] for each in proposals]), 0)
        with self._using_store():
            if scatter and "value" in decision:
                for rank, value in enumerate(decision.pop("value")):
                    channel.put(f"{name}/to/{rank}", value)
            channel.post("decided", name, decision)
            with self._tidying:
                channel.delete_messages(min(read))
        return error

    def _tell_if_kept_waiting(self, name: str, steps: int) -> None:
        slot = self._slots.setdefault(("decided" if self.rank else "proposed", name), _Slot())
        if not slot.wait(LATE_SECS, self._failed):
            with self._using_store():
                self._channel.post("waiting", self._turns["meet"], steps)

    def _watch_for_passing(self, turn: int, steps: int) -> None:
        """A rank that begins a step beyond a meeting may wait there for ever, in a collective."""
        while not self._left.wait(0.1, self._failed) and not self._failed.is_set:
            has_passed = self.progress().steps > steps  # read first, since it may go on once it has met
            if self._turns["meet"] >= turn:
                return
            if has_passed:
                return self._announce(_UNEVEN)

    def _await(self, kind: str, name: str, timeout: float | None) -> Any:
        slot = self._slots.setdefault((kind, name), _Slot())
        if not slot.wait(timeout, self._failed):
            raise RankError(
                self.verdict
                or f"waited {timeout:g} s for the other ranks. During training, all must call run.every "
                "at the same step, and all must log the keep_best metric if it is logged inside a step"
            )
        return self._slots.pop((kind, name)).value

    def _listen(self) -> None:
        try:
            while self._handle(*self._channel.next_message()):
                pass
        except Exception as error:
            self._lose_store(f"is gone ({error!s:.200})")

    def _handle(self, kind: str, *fields: Any) -> bool:
        """Return whether more messages will follow."""
        match kind, fields:
            case "notice", (called_round,):
                if called_round == self._round:  # a notice may come after its round is over
                    self._pause_and_report()
            case "meeting", (boundary,):
                self._meetings.append(boundary)
                self._round += 1
                self._released.set()
            case "waiting", (turn, steps):
                if self._turns["meet"] < turn:
                    Thread(
                        functools.partial(self._watch_for_passing, turn, steps), name="stepkeeper-ranks"
                    ).start()
            case "alarm", ():
                self._heartbeat.hurry()
                self.hear_alarm()
            case "roll call", (roll,):
                self._channel.put(f"roll/{roll}/from/{self.rank}", self.progress().text)
                self._channel.count(f"roll/{roll}/answers")
            case "verdict", (why,):
                self._fail(why)
                return False
            case _, (name, *value) if kind == "decided" or self.rank == 0:
                slot = self._slots.setdefault((kind, name), _Slot())
                slot.value = value[0] if value else None
                slot.set()
                return (kind, name) != ("decided", "leave/1")
        return True

    def _pause_and_report(self) -> None:
        channel, name = self._channel, f"call/{self._round}"
        self._released = Latch()
        # The pause comes before the reading, and the training thread counts before it looks for a pause.
        self._training.alert()
        channel.put(f"{name}/from/{self.rank}", self._training.boundaries)
        if channel.count(f"{name}/reports") == self.size:
            channel.post("meeting", 1 + max(channel.take(f"{name}/from/{rank}") for rank in range(self.size)))
            channel.forget(f"{name}/reports")
            channel.forget(name)

    def _announce(self, why: str) -> None:
        """End every rank. The first to say so takes a roll call, since its own error may be only an echo."""
        with contextlib.suppress(RankError), self._using_store():
            for roll in itertools.count():  # another, if the rank that took the last one died over it
                if self._channel.count(f"roll/{roll}/callers") == 1:
                    self._call_roll(roll, why)
                    return
                if self._failed.wait(2 * ROLL_CALL_SECS, self._left) or self._left.is_set:
                    return

    def _call_roll(self, roll: int, why: str) -> None:
        """Post the verdict: `why`, after the names of any ranks that do not answer."""
        channel = self._channel
        channel.post_past_gaps("roll call", roll)
        all_answered = _soon(lambda: channel.count(f"roll/{roll}/answers", 0) == self.size)
        unsure = () if all_answered else range(self.size)
        silent = [rank for rank in unsure if not channel.has_parcel(f"roll/{roll}/from/{rank}")]
        if why == _UNEVEN:
            present = (rank for rank in range(self.size) if rank not in silent)
            counts = by_ranks({rank: channel.take(f"roll/{roll}/from/{rank}") for rank in present})
            why = f"{why} ({counts}). {UNEVEN_ADVICE}"
        if silent:
            why = f"no answer from {name_ranks(silent)}: killed or frozen. Before that, {why}"
        channel.post_past_gaps("verdict", why)

    def _lose_store(self, how: str) -> None:
        self._fail(f"the process group's store, which rank 0 or its launcher holds, {how}")

    def _fail(self, why: str) -> None:
        if self._failed.is_set or self._left.is_set:
            return
        self.verdict = why
        self._failed.set()
        self._training.alert()

        def abandon() -> None:
            if not self._left.wait(UNWIND_SECS):  # training is stuck in a collective with the failed rank
                self.on_abandon(StopReason("error", why))

        Thread(abandon, name="stepkeeper-ranks").start()

    def _leave_last(self) -> None:
        """The store ends with rank 0 or its launcher, so rank 0 waits until the others are done with it."""

        def wait() -> None:
            with contextlib.suppress(Exception):  # the store may be gone already
                self._channel.count("left")
                if self.rank == 0:
                    # The first roll call will do: counting a rank that died since only prolongs the wait.
                    expected = self._channel.count("roll/0/answers", 0) or self.size
                    _soon(lambda: self._channel.count("left", 0) >= expected)

        # The wait is on a thread, since a frozen store would block this one for ever.
        thread = Thread(wait, name="stepkeeper-ranks")
        thread.start()
        thread.join(2 * ROLL_CALL_SECS)

    @contextlib.contextmanager
    def _using_store(self) -> Iterator[None]:
        if self._failed.is_set:
            raise RankError(self.verdict)
        try:
            yield
        except RuntimeError as error:
            self._lose_store(f"is gone ({error!s:.200})")
            raise RankError(self.verdict) from None


def _outcome(function: Callable[[], Any], rank: int) -> tuple[dict[str, Any], BaseException | None]:
    try:
        return {"value": function()}, None
    except Exception as error:
        why = str(error) if isinstance(error, RankError) else f"rank {rank} failed: {describe(error)}"
        return {"error": why[:20_000]}, error


def _soon(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + ROLL_CALL_SECS
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True
