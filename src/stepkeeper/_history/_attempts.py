"""All attempts at a run, and how their wall time divides."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from stepkeeper._loop import Reliability

from ._folder import LaterFormatError, RunFolder, RunFolderError, read_json, write_json
from ._records import AttemptRecord, Ending, Part, Parts, RankRecord, TimeSplit

# Older attempts count only in the totals.
MAX_ATTEMPTS = 100

KILLED = Ending("killed")


@dataclass
class Account:
    """Wall time by part, for one attempt or several."""

    parts: Parts = field(default_factory=dict)
    lost_steps: int = 0
    idle_secs: float = 0.0  # between attempts, and in none of the parts

    @property
    def secs(self) -> float:
        return sum(self.parts.values())

    def __add__(self, other: Account) -> Account:
        parts = self.parts | {name: self.parts.get(name, 0) + secs for name, secs in other.parts.items()}
        return Account(parts, self.lost_steps + other.lost_steps, self.idle_secs + other.idle_secs)


class Crash(NamedTuple):
    """What one crash has cost."""

    attempt: int
    ending: Ending
    step: int
    lost_steps: int
    lost_secs: float
    restart_secs: float | None  # from the crash until the run trained again, if it has
    is_exact: bool  # otherwise it may have gone on a little after it was last heard from


@dataclass
class History:
    attempts: list[AttemptRecord]
    earlier: Account
    faults: list[str] = field(default_factory=list)  # files that could not be read

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        """Damage costs only the damaged file. All attempts but the last have an ending."""
        history = cls([], Account())
        # The folders are listed first, since a new attempt stores the history and then deletes some.
        numbers = folder.attempt_numbers()
        with noting_faults(history.faults):
            history = read_json(folder.history, cls)
        for number in numbers:
            if not history.attempts or number > history.attempts[-1].number:
                with noting_faults(history.faults):
                    history.attempts.append(read_json(folder.totals(number, 0), RankRecord).attempt)
        for attempt in history.attempts[:-1]:
            attempt.ending = attempt.ending or KILLED
        return history

    @property
    def last_entered(self) -> AttemptRecord | None:
        return next((each for each in reversed(self.attempts) if each.first_step is not None), None)

    def reliability(self, counts_kills: bool) -> Reliability:
        """Only under the launcher does a snapshot help against a kill."""
        entered = [each for each in self.attempts if each.first_step is not None]
        endings = [each.ending or KILLED for each in entered]
        crashes = [each for each in endings if each.is_crash and (counts_kills or each.kind != "killed")]
        secs = sum(each.now.secs - each.now.parts.get(Part.START_UP, 0) for each in entered)
        return Reliability(len(crashes), max(secs, 0))

    def crashes(self, accounts: list[Account]) -> list[Crash]:
        crashes: list[Crash] = []
        trains_again_at = None
        for attempt, account in zip(reversed(self.attempts), reversed(accounts), strict=True):
            if attempt.first_step is None:
                continue
            if (ending := attempt.ending) and ending.is_crash:
                lost = account.lost_steps, account.parts.get(Part.LOST, 0)
                restart_secs = trains_again_at and max(trains_again_at - attempt.updated, 0)
                crashes.append(
                    Crash(attempt.number, ending, attempt.now.step, *lost, restart_secs, ending != KILLED)
                )
            start_up_secs = attempt.first_step_secs or attempt.now.parts.get(Part.START_UP, 0)
            trains_again_at = attempt.started + start_up_secs
        return crashes[::-1]

    def write(self, folder: RunFolder) -> None:
        surplus = max(len(self.attempts) - MAX_ATTEMPTS, 0)
        earlier = sum(self.accounts(None)[:surplus], self.earlier)
        attempts = [vars(attempt) for attempt in self.attempts[surplus:]]
        write_json(folder.history, {"earlier": vars(earlier), "attempts": attempts})

    def accounts(self, next_step: int | None) -> list[Account]:
        """One for each attempt. `next_step` is where the run would resume, if its last attempt is over."""
        accounts: list[Account] = []
        next_start = 0.0
        for attempt in reversed(self.attempts):
            accounts.append(_account(attempt, next_step))
            accounts[-1].idle_secs = max(next_start - attempt.updated, 0)
            next_start = attempt.started
            if attempt.first_step is not None:
                next_step = min(attempt.first_step, attempt.first_step if next_step is None else next_step)
        return accounts[::-1]


@contextlib.contextmanager
def noting_faults(faults: list[str]) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        error.__traceback__ = None  # it would form a cycle, and keep the user's frames
    except LaterFormatError:
        raise
    except RunFolderError as error:
        faults.append(str(error))


def _account(attempt: AttemptRecord, next_step: int | None) -> Account:
    """The work past `next_step` had to be done again, so all the time since that step counts as lost."""
    now, first_step = attempt.now, attempt.first_step
    has_stalled = attempt.ending is not None and attempt.ending.kind == "stalled"
    if next_step is None or first_step is None or (now.step <= next_step and not has_stalled):
        return Account(_adding_up(now))
    start_up = min(now.parts.get(Part.START_UP, 0), now.secs)
    start = TimeSplit(first_step, start_up, {Part.START_UP: start_up})
    kept = _at_step(max(next_step, first_step), [start, *attempt.saves], now)
    return Account(_adding_up(kept) | {Part.LOST: max(now.secs - kept.secs, 0)}, max(now.step - kept.step, 0))


def _at_step(step: int, splits: list[TimeSplit], end: TimeSplit) -> TimeSplit:
    """Exact at a checkpoint that has a split, and in proportion to the steps at an older one."""
    before = [split for split in splits if split.step <= step][-1]
    after = next((split for split in splits if split.step > step), end)
    share = min((step - before.step) / max(after.step - before.step, 1), 1)

    def between(low: float, high: float) -> float:
        return low + share * (high - low)

    parts = {name: between(before.parts.get(name, 0), secs) for name, secs in after.parts.items()}
    return TimeSplit(step, between(before.secs, after.secs), parts)


def _adding_up(split: TimeSplit) -> Parts:
    return split.parts | {Part.OTHER: max(split.secs - sum(split.parts.values()), 0)}
