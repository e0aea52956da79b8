"""Having a program's edits to an optimizer and its schedulers outlast the restore."""

import copy
import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from stepkeeper._frameworks._settings import Edit, Revisions, Settings, Tuner, rescaled

from . import _schedulers
from ._optimizers import SCHEDULED

# Among a group's settings: whether a scheduler drives it.
_HAS_SCHEDULER = "scheduled"
_MOST_SHOWN = 4
_NEGLIGIBLE = 1e-9  # of a rate's first value: a schedule has taken it to zero
# The moments that torch's optimizers make at their first step only if a setting calls for them.
_OPTIONAL_MOMENTS = {
    "amsgrad": ("max_exp_avg_sq", "exp_avg_sq"),
    "centered": ("grad_avg", "square_avg"),
    "momentum": ("momentum_buffer", "square_avg"),
}


def tuners(objects: Mapping[str, Any]) -> list[Tuner]:
    families: dict[Any, dict[str, Any]] = defaultdict(dict)
    for path, value in objects.items():
        if isinstance(value, torch.optim.Optimizer):
            families[_unwrapped(value)][path] = value
        elif _schedulers.is_scheduler(value):
            families[_unwrapped(_schedulers.unwrapped(value).optimizer)][path] = value
    return [OptimizerTuner(optimizer, members) for optimizer, members in families.items()]


def _unwrapped(optimizer: Any) -> Any:
    """Accelerate's and Lightning's wrappers share the groups of the one inside."""
    inner = getattr(optimizer, "optimizer", None)
    return inner if isinstance(inner, torch.optim.Optimizer) else optimizer


class OptimizerTuner:
    """An edit's keys are (path, group, setting) for the optimizer, and (path, argument) for a scheduler."""

    def __init__(self, optimizer: Any, members: dict[str, Any]) -> None:
        """`members` are the optimizer and its schedulers, as far as the state has them."""
        self.optimizer, self._members = optimizer, members
        self._schedulers = {path: each for path, each in members.items() if _schedulers.is_scheduler(each)}
        self._built = [copy.deepcopy(_without_parameters(group)) for group in optimizer.param_groups]
        self._edits: Sequence[Edit] = ()
        self._saved: dict[str, Any] = {}  # the schedulers' states, which wait for `catch_up`
        self._fresh: dict[str, Any] = {}  # and their states as they were built
        self._saved_rates: list[float] = []
        self._saved_bases: list[float] = []  # the rates that those were scheduled from

    @property
    def objects(self) -> list[Any]:
        return list(self._members.values())

    def settings(self) -> Settings:
        groups = list(map(_settings_of_group, self.optimizer.param_groups))
        schedulers = {path: _schedulers.settings_of(each) for path, each in self._schedulers.items()}
        return dict.fromkeys(self._members, groups) | schedulers

    def revisions(self, edits: Sequence[Edit]) -> Revisions:
        self._edits = edits
        revisions = {}
        for path, member in self._members.items():
            if path not in self._schedulers:
                revisions[id(member)] = functools.partial(self._revise_groups, path)
            elif self._is_schedule_edited():
                revisions[id(member)] = functools.partial(self._hold_back, path)
        return revisions

    def catch_up(self) -> str:
        if not self._is_schedule_edited():
            return ""
        replayed = [
            path
            for path, saved in self._saved.items()
            if _schedulers.can_replay(self._schedulers[path], saved)
        ]
        # Beside one that needs a metric, the rate stays in proportion unless the others' course has changed.
        if len(replayed) < len(self._saved) and not any(edit.keys[0] in replayed for edit in self._edits):
            replayed = []
        if replayed:
            self._replay(replayed)
        for path in self._saved.keys() - replayed:
            self._merge(path)
        return self._note()

    def stretch(self, ratio: float, epochs: int) -> str:
        replayable = [
            _schedulers.can_replay(self._schedulers[path], each) for path, each in self._saved.items()
        ]
        follows_steps = any(_schedulers.count_in(each) > epochs + 1 for each in self._saved.values())
        edits = (edit for edit in self._edits if edit.keys[0] in self._schedulers)
        if not (all(replayable) and follows_steps and any(_has_ratio(edit, ratio) for edit in edits)):
            return ""
        for path, fresh in self._fresh.items():
            self._schedulers[path].load_state_dict(copy.deepcopy(fresh))
        for group, rate in zip(self.optimizer.param_groups, self._saved_rates, strict=False):
            _assign(group, "lr", rate)
        self._replay(list(self._saved), ratio)
        return self._note()

    def _note(self) -> str:
        rates = list(dict.fromkeys(f"{rate:.4g}" for rate in self._rates()))
        note = f"the learning rate is now {', '.join(rates[:_MOST_SHOWN])}"
        if "initial_lr" in self._built[0] and not self._schedulers:
            note += ", until its scheduler, which the state lacks, sets another"
        return note

    def _is_schedule_edited(self) -> bool:
        driven = {"lr", _HAS_SCHEDULER, *SCHEDULED, *_cycled(self._built[0])}
        return any(edit.keys[0] in self._schedulers or edit.keys[2] in driven for edit in self._edits)

    def _revise_groups(self, path: str, saved: Any) -> Any:
        self._saved_rates = [_schedulers.plain(group.get("lr")) for group in saved["param_groups"]]
        self._saved_bases = [_schedulers.plain(group.get("initial_lr", 0)) for group in saved["param_groups"]]
        for group in saved["param_groups"]:
            if torch.is_tensor(group.get("lr")):  # one that groups share must not be rescaled twice
                group["lr"] = group["lr"].clone()
        groups = list(zip(saved["param_groups"], copy.deepcopy(self._built), strict=False))
        for group, built in groups:
            group |= {name: value for name, value in built.items() if name not in group}
        edits = [edit for edit in self._edits if edit.keys[0] == path]
        for edit in sorted(edits, key=lambda edit: edit.keys[2] == _HAS_SCHEDULER):
            group, built = groups[int(edit.keys[1])]
            added = saved["param_groups"][len(groups) :] if edit.keys[1] == "0" else []
            for each in [*(each for each in added if _shares_setting(each, group, edit.keys[2])), group]:
                _apply(edit, each, built)
            if edit.keys[2] in _OPTIONAL_MOMENTS and edit.new:
                _add_moments(saved["state"], *_OPTIONAL_MOMENTS[edit.keys[2]])
        return saved

    def _hold_back(self, path: str, saved: Any) -> Any:
        self._saved[path], self._fresh[path] = saved, copy.deepcopy(self._schedulers[path].state_dict())
        return self._schedulers[path].state_dict()

    def _replay(self, paths: list[str], ratio: float = 1) -> None:
        inner = {id(part) for each in self._schedulers.values() for part in _schedulers.parts_of(each)}
        pairs = [(self._schedulers[path], self._saved[path]) for path in paths]
        pairs = [each for each in pairs if id(each[0]) not in inner]
        groups, reductions = self.optimizer.param_groups, self._reductions(pairs)
        for group, built in zip(groups, self._built, strict=False):
            for name in ("lr", *_cycled(built)):
                _assign(group, name, built[name])
        # The schedulers were built without the groups that training has added.
        added = groups[len(self._built) :]
        del groups[len(self._built) :]
        try:
            _schedulers.replay(pairs, self._saved_rates, ratio)
        finally:
            groups += added
        for group, reduction in zip(groups[: len(self._built)], reductions, strict=False):
            if not math.isclose(reduction, 1, rel_tol=1e-4):
                _assign(group, "lr", float(group["lr"]) * reduction)
        for group in added:
            self._follow_first_group(group)
        for scheduler, saved in pairs:
            state = scheduler.state_dict()
            if added:
                _extend_to_all_groups(state, saved, groups)
            scheduler.load_state_dict(state | self._last_rates(state))

    def _reductions(self, pairs: list[tuple[Any, Any]]) -> list[float]:
        """What the loop or a plateau had made of each scheduled rate, as far as that can be worked out."""
        expected = list(self._saved_bases)
        for scheduler, saved in pairs:
            if (factors := _schedulers.factors_at(scheduler, saved)) is None:
                return []
            expected = [rate * factor for rate, factor in zip(expected, factors, strict=False)]
        rates = zip(self._saved_rates, expected, self._saved_bases, strict=False)
        return [saved / rate if rate > _NEGLIGIBLE * base else 1 for saved, rate, base in rates]

    def _follow_first_group(self, group: dict[str, Any]) -> None:
        """A group that training has added moves by as much as the schedule has moved the first."""
        first = self.optimizer.param_groups[0]
        if not (self._saved_bases and self._saved_bases[0] and first["initial_lr"]):
            return
        before, now = self._saved_rates[0] / self._saved_bases[0], float(first["lr"] / first["initial_lr"])
        if before <= _NEGLIGIBLE:
            _assign(group, "lr", float(group.get("initial_lr", first["initial_lr"])) * now)
        elif not math.isclose(before, now):
            _assign(group, "lr", float(group["lr"]) * now / before)

    def _last_rates(self, state: dict[str, Any]) -> dict[str, Any]:
        rates = copy.deepcopy([group["lr"] for group in self.optimizer.param_groups])
        return {"_last_lr": rates} if "_last_lr" in state else {}

    def _merge(self, path: str) -> None:
        """Go on from the saved progress, with the edited settings."""
        scheduler = self._schedulers[path]
        edited = {edit.keys[1] for edit in self._edits if edit.keys[0] == path}
        edited |= {"base_lrs", "best"} if "mode" in edited else {"base_lrs"}
        kept = {"last_epoch"} if "class" in edited else self._saved[path].keys() - edited
        state = scheduler.state_dict()
        state |= {name: value for name, value in self._saved[path].items() if name in kept and name in state}
        scheduler.load_state_dict(state | self._last_rates(state))

    def _rates(self) -> list[float]:
        return [float(group.get("lr") or 0) for group in self.optimizer.param_groups]


def _has_ratio(edit: Edit, ratio: float) -> bool:
    """Roughly, since a count of steps is rounded."""
    olds, news = (each if isinstance(each, list | tuple) else [each] for each in (edit.old, edit.new))
    pairs = [(old, new) for old, new in zip(olds, news, strict=False) if type(old) in (int, float)]
    return any(
        type(new) is type(old) and new != old and math.isclose(new, old * ratio, rel_tol=0.1)
        for old, new in pairs
    )


def _extend_to_all_groups(state: dict[str, Any], saved: Any, groups: list[dict[str, Any]]) -> None:
    """A scheduler's lists by group take the `saved` items for the groups that training has added."""
    for name, value in state.items():
        if isinstance(value, list) and len(saved.get(name) or ()) == len(groups):
            state[name] = value + saved[name][len(value) :]
    if "base_lrs" in state:
        pairs = zip(groups, state["base_lrs"], strict=False)
        state["base_lrs"] = [group.get("initial_lr", base) for group, base in pairs]


def _without_parameters(group: dict[str, Any]) -> dict[str, Any]:
    """A group may also hold objects of the user's."""
    kinds = int | float | str | tuple | list | torch.Tensor | None
    settings = {name: value for name, value in group.items() if isinstance(value, kinds)}
    return {name: value for name, value in settings.items() if name not in ("params", "param_names")}


def _cycled(group: dict[str, Any]) -> list[str]:
    """The settings besides the rate that its scheduler moves."""
    return [name for name in ("momentum", "betas") if name in group and "base_momentum" in group]


def _settings_of_group(group: dict[str, Any]) -> dict[str, Any]:
    settings = {name: _schedulers.plain(value) for name, value in _without_parameters(group).items()}
    settings[_HAS_SCHEDULER] = "initial_lr" in settings
    if "initial_lr" in settings:
        settings["lr"] = settings.pop("initial_lr")
    for name in _cycled(group):
        settings[name] = ["cycled", *settings[name][1:]] if name == "betas" else "cycled"
    return settings


def _shares_setting(group: dict[str, Any], other: dict[str, Any], name: str) -> bool:
    """As a group does that was added with no value of its own."""
    names = [name, "initial_lr"] if name == "lr" else [name]
    return any(
        each in group and _schedulers.plain(group[each]) == _schedulers.plain(other.get(each))
        for each in names
    )


def _apply(edit: Edit, group: dict[str, Any], built: dict[str, Any]) -> None:
    name = edit.keys[2]
    if name == _HAS_SCHEDULER:
        for stale in SCHEDULED - built.keys():
            group.pop(stale, None)
        _assign(group, "lr", built["lr"])
    elif name == "lr" and None not in (edit.old, edit.new):
        _assign(group, "lr", rescaled(float(group["lr"]), edit))
        if "initial_lr" in built:
            group["initial_lr"] = built["initial_lr"]
    else:
        group[name] = built[name]


def _assign(group: dict[str, Any], name: str, value: Any) -> None:
    if torch.is_tensor(group[name]):
        group[name].fill_(float(value))
    else:
        group[name] = _schedulers.plain(value) if torch.is_tensor(value) else value


def _add_moments(moments: dict[Any, dict[str, Any]], name: str, like: str) -> None:
    for table in moments.values():
        if like in table:
            table.setdefault(name, torch.zeros_like(table[like]))
