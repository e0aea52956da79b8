"""`stepkeeper check`: running a program unbroken and with stops, and comparing what it notes at each step."""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from stepkeeper._run import PLAN_VARIABLE, ProbeNote, ProbePlan

from .verdict import Notes, Place, Verdict, compare_resumed, compare_unbroken, describe_place

_LAST_LINES = 25
_FEW_PLACES = 16


class Outcome(NamedTuple):
    status: int
    output: str


# Runs the program once, with these variables added to its environment.
Program = Callable[[dict[str, str]], Outcome]


class UncheckableError(Exception):
    """The program fails even when it is not stopped, or has no run."""


def python_program(arguments: Sequence[str]) -> Program:
    def run(variables: dict[str, str]) -> Outcome:
        ended = subprocess.run(
            [sys.executable, *arguments],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        return Outcome(ended.returncode, ended.stdout)

    return run


class Check:
    def __init__(self, program: Program, steps: int, scratch: Path, say: Callable[[str], None]) -> None:
        self._program, self._steps, self._scratch, self._say = program, steps, scratch, say
        self._attempts = 0

    def verdict(self) -> Verdict:
        first, second = self._unbroken("first"), self._unbroken("second")
        verdict, noise = compare_unbroken(first, second)
        if verdict.status:
            return verdict
        stops = _places_to_stop([place for rank, place in first if rank == 0])
        verdict.stops, resumed_at = stops, None
        for stop in (*stops, None):
            self._say(f"stopping at {describe_place(stop)}" if stop else "resuming to the end")
            notes, outcome = self._attempt("stopped", stop)
            expected = {key: note for key, note in first.items() if _is_between(key[1], resumed_at, stop)}
            error = _last_lines(outcome) if outcome.status else None
            if compare_resumed(verdict, expected, notes, noise, resumed_at, error).status:
                break
            resumed_at = stop
        return verdict

    def _unbroken(self, name: str) -> Notes:
        self._say(f"the {name} unbroken run")
        notes, outcome = self._attempt(name, None)
        if outcome.status:
            hint = " (its passes are cut short; if that is why, raise --steps)" if notes else ""
            if "RANK expected" in outcome.output or "TORCHELASTIC_RUN_ID" in os.environ:
                hint = (
                    " (for several ranks: stepkeeper check -m torch.distributed.run --nproc-per-node 2 ...)"
                )
            ended = f"the program ended with status {outcome.status}{hint}"
            raise UncheckableError(f"{ended}:\n{_last_lines(outcome)}")
        if not notes:
            raise UncheckableError(
                f"the program took no step in a Run with a directory:\n{_last_lines(outcome)}"
            )
        return notes

    def _attempt(self, run: str, stop: Place | None) -> tuple[Notes, Outcome]:
        self._attempts += 1
        folder = self._scratch / f"notes-{self._attempts}"
        folder.mkdir()
        plan = ProbePlan(str(self._scratch / run), str(folder), self._steps, stop)
        outcome = self._program({PLAN_VARIABLE: msgspec.json.encode(plan).decode()})
        notes: Notes = {}
        for file in folder.glob("*.jsonl"):
            for note in msgspec.json.Decoder(ProbeNote).decode_lines(file.read_bytes()):
                notes[int(file.stem), (note.step, note.epoch)] = note
        return dict(sorted(notes.items(), key=lambda item: item[0][::-1])), outcome


def _places_to_stop(places: list[Place]) -> list[Place]:
    """Inside the first epoch, before and after the code below its batch loop, and inside a later one."""
    first = [place for place in places[:-1] if place[1] == 0]
    later = [place for place in places[:-1] if place[1] > 0]
    if later:
        chosen = [*first[len(first) // 3 :][:1], *first[-1:], later[0], *later[2:3]]
        if len(later) > _FEW_PLACES:  # a change of phase may come late
            chosen.append(later[-4])
    else:
        chosen = [*first[:1], *first[len(first) * 2 // 5 :][:1], *first[len(first) * 3 // 4 :][:1]]
    return sorted(set(chosen or places))


def _is_between(place: Place, after: Place | None, until: Place | None) -> bool:
    return (after is None or place > after) and (until is None or place <= until)


def _last_lines(outcome: Outcome) -> str:
    return "\n".join(outcome.output.splitlines()[-_LAST_LINES:])
