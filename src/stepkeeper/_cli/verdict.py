"""What `stepkeeper check` concludes from the notes of two runs, and how it says so."""

from typing import Literal

import msgspec

from stepkeeper._base import printable
from stepkeeper._run import ProbeNote

Place = tuple[int, int]  # how many steps and epochs are finished
Notes = dict[tuple[int, Place], ProbeNote]  # by rank and place, in the order of training
_Name = tuple[str, str]  # a kind of thing that is hashed, and which one

_DATA: _Name = ("data", "")
_STATUSES = {"exact": 0, "differs": 1, "unrepeatable": 3}


class Verdict(msgspec.Struct):
    result: Literal["exact", "differs", "unrepeatable"]
    steps: int  # that were compared
    run: str  # the folder that the program gave
    cut_at: int | None  # how many batches of a pass were used, if its end was never reached
    stops: list[Place] = []
    resumed_at: Place | None = None  # last, before the difference
    step: int | None = None  # the first after which there is one
    rank: int | None = None  # if there are several
    entries: list[str] = []
    causes: list[str] = []
    warning: list[str] = []  # what the run itself has named
    error: str | None = None  # the end of the output of a resume that failed

    @property
    def status(self) -> int:
        return _STATUSES[self.result]


def compare_unbroken(first: Notes, second: Notes) -> tuple[Verdict, set[_Name]]:
    """Also returns what differs between them and leaves training alone: a clock, or an unused generator."""
    last = list(first.values())[-1]
    warning = next((note.warning for note in reversed(first.values()) if note.warning), [])
    verdict, noise = Verdict("exact", last.step, last.run, last.cut_at, warning=warning), set[_Name]()
    # An environment often keeps the time. Where it matters, the weights that learn from it differ too.
    trains_others = any(
        note.entries[name] != last.entries.get(name)
        for note in first.values()
        for name in note.entries
        if name not in note.pickled
    )
    for key, note in first.items():
        found = _differences(note, second.get(key))
        noise |= found
        entries = [
            name for kind, name in found if kind == "entry" and not (trains_others and name in note.pickled)
        ]
        if entries or _DATA in found or key not in second:
            verdict.result = "unrepeatable"
            causes = [_unseeded(*each) for each in sorted(noise) if each[0] != "entry"]
            causes.append("a kernel that is not deterministic, or a clock or an id in the state")
            _note_difference(verdict, first, key, entries, causes)
            break
    return verdict, noise


def compare_resumed(
    verdict: Verdict,
    expected: Notes,
    notes: Notes,
    noise: set[_Name],
    resumed_at: Place | None,
    error: str | None,
) -> Verdict:
    """Of one attempt. It goes on past a variable or a stream that differs, to see what comes of that."""
    suspects: dict[_Name, None] = {}
    for key, note in expected.items():
        if key not in notes:
            cause = "the resume fails" if error else "the resume does not take this step in this epoch"
            suspects, verdict.error = {("", cause): None, **suspects}, error
        found = _differences(note, notes.get(key)) - noise
        suspects |= dict.fromkeys(sorted(each for each in found if each[0] != "entry"))
        entries = [name for kind, name in found if kind == "entry"]
        is_plain = entries or key not in notes
        if is_plain or (any(kind != "stream" for kind, _ in found) and not verdict.status):
            verdict.result, verdict.resumed_at = "differs", resumed_at
            _note_difference(verdict, expected, key, entries, [_unsaved(*each) for each in suspects])
        if is_plain:
            break
    if error and not verdict.status:
        verdict.result, verdict.resumed_at, verdict.error = "differs", resumed_at, error
        verdict.causes = ["the program fails when it is stopped, or at its end after a resume"]
    if verdict.status and not verdict.causes:
        verdict.causes = ["something that a state_dict leaves out, or that the loop keeps out of sight"]
    return verdict


def describe_place(place: Place) -> str:
    step, epoch = place
    return f"step {step:,}" + (f" (epochs finished: {epoch})" if epoch else "")


def as_text(verdict: Verdict) -> str:
    lines = [_headline(verdict)]
    if verdict.result == "exact":
        cut = f", each pass cut to {verdict.cut_at:,} batches" if verdict.cut_at else ""
        lines.append(f"  checked: the run of {verdict.run}{cut}, and nothing after its block")
    if verdict.entries:
        lines.append(f"  entries that differ: {', '.join(verdict.entries)}")
    lines += [f"  likely cause: {cause}" for cause in verdict.causes]
    if verdict.warning:
        unseen = "" if verdict.status else ", which these steps do not show"
        lines += [f"the run warns of this{unseen}:", *(f"  {line}" for line in verdict.warning)]
    if verdict.error:
        lines += ["the program's last lines:", *(f"  {line}" for line in verdict.error.splitlines())]
    return "\n".join(map(printable, lines))


def _headline(verdict: Verdict) -> str:
    if verdict.result == "exact":
        stops = ", ".join(dict.fromkeys(f"{step:,}" for step, _ in verdict.stops))
        return (
            f"exact: {verdict.steps:,} steps give the same bits unbroken, and with stops after steps {stops}"
        )
    where = f"after step {verdict.step or 0:,}"
    if verdict.rank is not None:
        where += f", on rank {verdict.rank}"
    if verdict.result == "unrepeatable":
        return f"not repeatable: two unbroken runs differ {where}"
    resumed = f"resumed at {describe_place(verdict.resumed_at)}" if verdict.resumed_at else "started again"
    return f"not exact: {resumed}, the run " + ("fails" if verdict.error else f"differs {where}")


def _note_difference(
    verdict: Verdict, notes: Notes, key: tuple[int, Place], entries: list[str], causes: list[str]
) -> None:
    rank, (verdict.step, _) = key
    verdict.rank = rank if any(each for each, _ in notes) else None
    verdict.entries, verdict.causes = sorted(entries), causes


def _differences(one: ProbeNote, other: ProbeNote | None) -> set[_Name]:
    if other is None:
        return set()
    found = {
        ("entry", name)
        for name in one.entries | other.entries
        if one.entries.get(name) != other.entries.get(name)
    }
    for kind, ours, theirs in (
        ("variable", one.variables, other.variables),
        ("stream", one.streams, other.streams),
    ):
        found |= {(kind, name) for name in ours.keys() & theirs.keys() if ours[name] != theirs[name]}
    return found | {_DATA} if one.batch != other.batch else found


def _unsaved(kind: str, name: str) -> str:
    causes = {
        "variable": f"the variable {name} does not have the value that it had",
        "stream": f"the random stream {name} is at another place",
        "data": "the data: the loader gives another batch",
    }
    return causes.get(kind, name)


def _unseeded(kind: str, name: str) -> str:
    causes = {
        "variable": f"the variable {name} differs",
        "stream": f"the random stream {name} is not seeded, if training draws from it",
        "data": "the data: the loader gives other batches",
    }
    return causes[kind]
