"""Resuming a program that was edited: what is taken from the program, and what the user is told.

Each checkpoint records the state's names and plain values as the program built them. Comparing that with
what it builds now tells an edit from the work of training.
"""

import contextlib
import json
import operator
import weakref
from collections.abc import Mapping
from typing import Any

from stepkeeper._base import describe, first_few, log
from stepkeeper._buckets import location_of
from stepkeeper._frameworks import Edit, Revisions, Tuner, adapters
from stepkeeper.checkpoint import RUN_SUBFOLDER, CheckpointError, contents_of, objects_of, spell

from ._settings import (
    describe_edit,
    edits_between,
    is_made_anew,
    is_read_by_function,
    is_scheduler_argument,
    outline,
    value_at,
)

_MOST_SHOWN = 8

Overridden = tuple[str, Any, Any]  # a name, its saved value, and the program's

# Where each optimizer has been trained by this process. Entered again, it is no longer as it was built.
_trained_in: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


class Edits:
    """Made before the state is restored."""

    def __init__(self, state: Mapping[str, Any], location: str, speaks: bool) -> None:
        self._state, self._speaks = state, speaks
        self._directory = location.removesuffix(RUN_SUBFOLDER)
        objects = objects_of(state)
        self._tuners = [each for adapter in adapters() for each in adapter.tuners(objects)]
        self._tuned_ids = {id(each) for tuner in self._tuners for each in tuner.objects}
        self._reused = [each for each in self._tuners if _trained_in.get(each.optimizer) == location]
        _trained_in.update({each.optimizer: location for each in self._tuners})
        self._built: dict[str, Any] = {
            "values": self._values(),
            "settings": {path: each for tuner in self._tuners for path, each in _settings(tuner).items()},
            "carried": {},
            "platform": _platform(),
        }
        self._before: dict[str, Any] | None = None  # `_built` as the checkpoint has it
        self._drawn: list[Edit] = []
        self._own_paths: dict[tuple[str, ...], Any] = {}
        self._step: int | None = None
        self._edited: dict[Tuner, list[Edit]] = {}
        self._added_keys: list[tuple[dict[Any, Any], Any, Any]] = []
        self._record = json.dumps(self._built)  # as text, so that no snapshot has to walk it

    def record(self, step: int) -> str:
        """For a checkpoint of `step`."""
        self._note_late_platform()
        before = self._before or {}
        if step != self._step or "steps_per_epoch" in self._built or "steps_per_epoch" not in before:
            return self._record
        # No pass has yet shown whether a schedule has to move, so the next attempt must still see its edit.
        edits = [each for edits in self._edited.values() for each in edits]
        paths = {each.keys[0] for each in edits if is_scheduler_argument(each) or is_read_by_function(each)}
        settings = self._built["settings"] | {path: before["settings"][path] for path in paths}
        return json.dumps(self._built | {"settings": settings, "steps_per_epoch": before["steps_per_epoch"]})

    def plan(self, record: str | None) -> Revisions:
        """Compare with a checkpoint's `record`. One of release 0.1 has none."""
        self._before = before = json.loads(record) if record else None
        self._edited, self._added_keys, self._drawn = {}, [], []
        if before is None:
            return {}
        self._note_added_keys(self._state, before["values"], is_top=True)
        self._note_own_paths(before["values"])
        for tuner in (each for each in self._tuners if each not in self._reused):
            edits = list(edits_between(before["settings"], _settings(tuner)))
            if _are_drawn(edits):
                self._record_as_before(tuner)
                self._drawn += [each for each in edits if not is_read_by_function(each)]
            elif edits:
                self._edited[tuner] = edits
        return {
            key: each for tuner, edits in self._edited.items() for key, each in tuner.revisions(edits).items()
        }

    @property
    def added_keys(self) -> set[tuple[int, Any]]:
        """Those that the edit has added to a dict in the state, each with that dict's id."""
        return {(id(container), key) for container, key, _ in self._added_keys}

    @property
    def names_before(self) -> list[str] | None:
        """Those that the state had on entering the attempt that saved the checkpoint, if that is known."""
        return list(self._before["values"]) if self._before else None

    def apply(self, step: int, compares_values: bool) -> None:
        """After the restore. On other ranks than saved it, values may differ with nobody editing them."""
        self._step = step  # a variable that holds this is the program's copy of `run.step`, and no edit
        for container, key, value in self._added_keys:
            container.setdefault(key, value)
        for (*keys, key), path in self._own_paths.items():
            with contextlib.suppress(Exception):  # it is frozen, and so the edit is named
                owner = value_at(self._state, tuple(keys))
                (operator.setitem if isinstance(owner, Mapping) else setattr)(owner, key, path)
        if self._drawn:
            changes = _described(self._drawn)
            self._say(
                f"the checkpoint wins over what looks drawn at random: {changes}. If it is an edit, round it"
            )
        notes = [note for tuner in self._edited if (note := _catch_up(tuner, step))]
        # A schedule's function may read a value that the restore has put back, which is named below.
        undone = {
            each.keys
            for tuner in self._edited
            for each in edits_between(self._built["settings"], _settings(tuner))
            if is_read_by_function(each)
        }
        if edits := [each for edits in self._edited.values() for each in edits if each.keys not in undone]:
            changes = _described(edits)
            self._say("; ".join([f"the program's new settings apply from step {step:,}: {changes}", *notes]))
        self._tell_of_overridden(self._overridden_settings())
        if compares_values:
            self._tell_of_values(self._overridden_values())
            self._tell_of_platform(self._built["platform"])
        self._record = json.dumps(self._built)

    def note_carried(self, name: str, given: Any, restored: Any) -> None:
        """`run.carry` has found the plain value `given` in a variable."""
        before = self._before["carried"] if self._before else {}
        self._built["carried"][name] = given
        self._record = json.dumps(self._built)
        edits = edits_between(before, {name: given}) if given not in (restored, self._step) else ()
        self._tell_of_values([((name, restored, given), each) for each in edits])

    def note_pass(self, steps: int, epoch: int) -> None:
        """A pass of `steps` begins. Other ranks or batches may have changed a schedule's length."""
        if "steps_per_epoch" not in self._built and (before := (self._before or {}).get("steps_per_epoch")):
            for tuner in self._edited if steps != before else ():
                if note := tuner.stretch(steps / before, epoch):
                    change = f"an epoch has {steps:,} steps in place of {before:,}"
                    self._say(
                        f"{change}, so the schedule moves to the same place in the data, and instead {note}"
                    )
        if self._built.get("steps_per_epoch") != steps:
            self._built["steps_per_epoch"] = steps
            self._record = json.dumps(self._built)

    def close(self) -> None:
        self._state, self._tuners, self._reused, self._edited, self._added_keys = {}, [], [], {}, []

    def _values(self) -> dict[str, Any]:
        return {name: outline(value, self._tuned_ids) for name, value in self._state.items()}

    def _note_added_keys(self, live: Any, before: Any, is_top: bool = False) -> None:
        """A restore gives a dict the checkpoint's keys, so those that the edit has added are put back."""
        if isinstance(before, list):
            before = {str(at): each for at, each in enumerate(before)}
        if not isinstance(before, dict):
            return
        for key, value in contents_of(live):
            if str(key) in before:
                self._note_added_keys(value, before[str(key)])
            elif isinstance(live, dict) and not is_top:
                self._added_keys.append((live, key, value))

    def _note_own_paths(self, before: Any) -> None:
        """A run that was forked or moved must not write its results into the directory that it had."""
        for edit in edits_between(before, self._built["values"]):
            with contextlib.suppress(LookupError, AttributeError, TypeError, ValueError):
                was_own, is_own = (f"{location_of(each)}/".startswith(self._directory) for each in edit[1:])
                if is_own and not was_own:
                    self._own_paths[edit.keys] = value_at(self._state, edit.keys)

    def _overridden_values(self) -> list[tuple[Overridden, Edit]]:
        if not self._before:
            return []
        built = self._built["values"]
        edited = {each.keys: each for each in edits_between(self._before["values"], built)}
        if not edited:
            return []
        differing = [each for each in edits_between(self._values(), built) if each.keys in edited]
        return [((spell(each.keys), each.old, each.new), edited[each.keys]) for each in differing]

    def _overridden_settings(self) -> list[Overridden]:
        """Where nothing says how an optimizer was built, an edit cannot be told from training."""
        overridden = []
        for tuner in self._reused if self._before else self._tuners:
            for each in edits_between(_settings(tuner), self._built["settings"]):
                overridden.append((f"the {each.keys[-1]} of {each.keys[0]}", each.old, each.new))
            self._record_as_before(tuner)
        return overridden

    def _record_as_before(self, tuner: Tuner) -> None:
        """The checkpoint wins, so a later edit is one of what it was built with."""
        earlier = self._before["settings"] if self._before else {}
        self._built["settings"] |= {path: earlier[path] for path in tuner.settings() if path in earlier}

    def _note_late_platform(self) -> None:
        """A program may first use its GPU inside the block."""
        known = self._built["platform"]
        if late := {name: each for name, each in _platform().items() if name not in known}:
            self._tell_of_platform(late)
            known.update(late)
            self._record = json.dumps(self._built)

    def _tell_of_platform(self, platform: dict[str, str]) -> None:
        before = self._before.get("platform") if self._before else None
        edits = list(edits_between(before, platform)) if before else []
        if changes := [f"{each.keys[0]} {each.old} -> {each.new}" for each in edits]:
            self._say(
                f"the state is exact, but later steps may round or draw differently: {_listed(changes)}"
            )

    def _tell_of_values(self, found: list[tuple[Overridden, Edit]]) -> None:
        """An id or a seed is meant to come from the checkpoint, but an edit may look just like one."""
        self._tell_of_overridden([each for each, edit in found if not is_made_anew(edit)])
        if names := [name for (name, _, _), edit in found if is_made_anew(edit)]:
            self._say(f"taken from the checkpoint: {first_few(names, _MOST_SHOWN, ', ')}")

    def _tell_of_overridden(self, overridden: list[Overridden]) -> None:
        if overridden:
            found = _listed(
                [f"{name} is {saved!r:.60}, not {given!r:.60}" for name, saved, given in overridden]
            )
            advice = "To change such a value, assign it inside the `with` block, or take it out of the state"
            self._say(f"the run goes on as it was saved: {found}. {advice}")

    def _say(self, text: str) -> None:
        if self._speaks:
            log.warning(text)


def _platform() -> dict[str, str]:
    return {name: each for adapter in adapters() for name, each in adapter.platform().items()}


def _settings(tuner: Tuner) -> dict[str, Any]:
    return {path: outline(settings) for path, settings in tuner.settings().items()}


def _are_drawn(edits: list[Edit]) -> bool:
    """As by a random search. An argument of a scheduler alone, such as `0.01 ** (1 / epochs)`, is not."""
    return all(map(is_made_anew, edits)) and not all(map(is_scheduler_argument, edits))


def _catch_up(tuner: Tuner, step: int) -> str:
    try:
        return tuner.catch_up()
    except Exception as error:
        why = f"the schedule that the program now builds cannot be taken to step {step:,}"
        raise CheckpointError(f"{why}: {describe(error):.500}") from error


def _listed(texts: list[str]) -> str:
    return first_few(list(dict.fromkeys(texts)), _MOST_SHOWN, "; ")


def _described(edits: list[Edit]) -> str:
    return _listed([f"{each.keys[0]} {describe_edit(each)}" for each in edits])
