"""What a scheduler's settings are, and taking a new one to the step that its predecessor had reached."""

import collections
import contextlib
import copy
import functools
import inspect
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from torch.optim import lr_scheduler

from stepkeeper._base import is_user_module
from stepkeeper._frameworks._adapter import Stateful

# What torch's schedulers change as they step, and what they only copy from the optimizer.
_NOT_SETTINGS = frozenset(
    {"last_epoch", "_step_count", "_last_lr", "T_cur", "T_i", "best", "num_bad_epochs", "cooldown_counter"}
    | {"base_lrs", "mode_worse"}
)
_MOST_CALLS_DEEP = 3
# Another Python compiles the same source to other code.
_CODE = f"code ({sys.implementation.cache_tag})"


def is_scheduler(value: Any) -> bool:
    """One of torch's, or one like them, as timm's and Accelerate's are."""
    if isinstance(value, torch.optim.Optimizer | torch.nn.Module) or not hasattr(type(value), "state_dict"):
        return False
    inner = unwrapped(value)
    drives_one = isinstance(getattr(inner, "__dict__", {}).get("optimizer"), torch.optim.Optimizer)
    is_named_so = "sched" in type(inner).__name__.lower()
    return drives_one and (is_named_so or isinstance(inner, lr_scheduler.LRScheduler))


def swa_state(scheduler: Any) -> Stateful:
    """In torch 2.9 its `state_dict` holds a function, which the program builds again."""

    def get() -> Any:
        return {name: value for name, value in scheduler.state_dict().items() if name != "anneal_func"}

    return Stateful("state_dict", get, scheduler.load_state_dict)


def unwrapped(scheduler: Any) -> Any:
    return scheduler.scheduler if type(scheduler).__name__ == "AcceleratedScheduler" else scheduler


def parts_of(scheduler: Any) -> Iterator[Any]:
    """Those that it steps, at any depth."""
    for part in getattr(unwrapped(scheduler), "_schedulers", ()):
        yield part
        yield from parts_of(part)


def settings_of(scheduler: Any) -> dict[str, Any]:
    scheduler = unwrapped(scheduler)
    state = {name: plain(each) for name, each in scheduler.state_dict().items() if name not in _NOT_SETTINGS}
    if parts := getattr(scheduler, "_schedulers", None):
        state["_schedulers"] = list(map(settings_of, parts))
    if functions := getattr(scheduler, "lr_lambdas", None):
        state["lr_lambdas"] = list(map(_settings_of_function, functions))
    if function := getattr(scheduler, "_scale_fn_custom", None):
        state["_scale_fn_custom"] = _settings_of_function(function)
    return {"class": type(scheduler).__name__, **state}


def plain(value: Any) -> Any:
    if torch.is_tensor(value):
        return value.item() if value.numel() == 1 else None
    if isinstance(value, collections.Counter):
        return sorted(value.elements())
    return list(map(plain, value)) if isinstance(value, list | tuple) else value


def _settings_of_function(function: Any, depth: int = 0) -> dict[str, Any]:
    """Its code and the values that it reads. It is not called, since it may count its calls or print."""
    if isinstance(function, functools.partial):
        bound = {"arguments": function.args, **function.keywords}
        return _settings_of_function(function.func, depth) | bound
    owner = getattr(function, "__self__", function)
    method = getattr(function, "__func__", type(function).__call__)
    if not inspect.isfunction(function):
        return (
            _settings_of_function(method, depth) | _mentioned(owner, method)
            if inspect.isfunction(method)
            else {}
        )
    settings: dict[str, Any] = {"function": function.__name__}
    code, outer = function.__code__, _closure_of(function)
    if is_user_module(function.__module__):
        constants = [each for each in code.co_consts if not inspect.iscode(each)]
        settings |= {_CODE: _digest(code.co_code, constants), "defaults": function.__defaults__}
        outer = {
            name: function.__globals__[name] for name in code.co_names if name in function.__globals__
        } | outer
    for name, value in outer.items():
        if inspect.isfunction(value) and depth < _MOST_CALLS_DEEP:
            settings[name] = _settings_of_function(value, depth + 1)
        elif isinstance(value, int | float | str | list | tuple):
            settings[name] = value
        elif not inspect.ismodule(value):
            settings[name] = _mentioned(value, function)
    return settings


def _closure_of(function: Any) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            values[name] = cell.cell_contents
    return values


def _mentioned(owner: Any, function: Any) -> dict[str, Any]:
    """Those of its attributes or items that the code of `function` names."""
    values, code = owner if isinstance(owner, dict) else getattr(owner, "__dict__", {}), function.__code__
    names = [each for each in (*code.co_names, *code.co_consts) if isinstance(each, str) and each in values]
    return {
        name: values[name] for name in names if isinstance(values[name], int | float | str | list | tuple)
    }


def _digest(code: bytes, constants: list[Any]) -> list[str]:
    """In a list, or it would pass for an id that is made anew."""
    # A set's order differs from one process to the next.
    texts = [sorted(map(ascii, each)) if type(each) is frozenset else each for each in constants]
    return [xxhash.xxh3_64_hexdigest(code + ascii(texts).encode())]


def count_in(state: Any) -> int:
    """How many steps a scheduler with this state has taken."""
    if "last_epoch" not in state and state.get("_schedulers"):
        return count_in(state["_schedulers"][0])
    return int(state.get("last_epoch", 0))


def can_replay(scheduler: Any, saved: Any) -> bool:
    """Whether its state follows from the count of its steps, as that of `ReduceLROnPlateau` does not."""
    scheduler = unwrapped(scheduler)
    if not isinstance(scheduler, lr_scheduler.LRScheduler):
        return False
    parameters = inspect.signature(scheduler.step).parameters.values()
    if any(each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters):
        return False
    return scheduler.step.__module__.startswith("torch.") or count_in(saved) > 0


def factors_at(scheduler: Any, saved: Any) -> list[float] | None:
    """By how much one of its class with the `saved` state has changed each rate, if a formula says so."""
    earlier = copy.copy(unwrapped(scheduler))
    if not hasattr(earlier, "_get_closed_form_lr") or saved.keys() != earlier.state_dict().keys():
        return None
    earlier.load_state_dict(saved)
    pairs = zip(plain(earlier._get_closed_form_lr()), plain(earlier.base_lrs), strict=True)
    return [rate / base if base else 0 for rate, base in pairs]


def replay(schedulers: list[tuple[Any, Any]], rates: list[float], ratio: float) -> None:
    """Step each new scheduler `ratio` times as often as its saved state says. `rates` were saved with it.

    Those with equal counts are stepped in turn. Of others, the one that set the saved rates comes last.
    """
    by_count = collections.defaultdict(list)
    for scheduler, saved in sorted(schedulers, key=lambda each: plain(each[1].get("_last_lr")) == rates):
        count = round(count_in(saved) * ratio) - count_in(scheduler.state_dict())
        by_count[count].append(unwrapped(scheduler))
    with warnings.catch_warnings(action="ignore"):  # of steps that no step of the optimizer precedes
        for count, together in by_count.items():
            for _ in range(count):
                for scheduler in together:
                    scheduler.step()
        for scheduler, saved in schedulers:
            # Warm restarts may be stepped to a fraction of an epoch.
            if hasattr(scheduler, "T_cur") and (fraction := saved.get("T_cur", 0) % 1):
                scheduler.step(scheduler.last_epoch + fraction)
