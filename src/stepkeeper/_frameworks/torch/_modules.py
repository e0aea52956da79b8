"""Modules: refusing a state before it is half loaded, and what their `state_dict` leaves out."""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch

from stepkeeper._base import is_user_module
from stepkeeper._frameworks._adapter import Attributes, Stateful

# In a module's state, beside its own keys: the totals of the torchmetrics metrics in it.
_METRICS = "(metrics)"
_OWN_ATTRIBUTES = frozenset(vars(torch.nn.Module())) - {"training"}


def module_state(module: Any) -> Stateful:
    module = unwrapped(module)
    keys: set[str] = {_METRICS}

    def get() -> Any:
        state = module.state_dict()
        if totals := {name: _totals(metric) for name, metric in _metrics(module).items()}:
            state[_METRICS] = totals
        return state

    def set_(state: Any) -> None:
        totals = state.pop(_METRICS, {})
        module.load_state_dict(state)
        for name, metric in _metrics(module).items():
            if name in totals:
                _set_totals(metric, *totals[name])

    def template() -> Any:
        state = module.state_dict()
        keys.update(state)
        return state | dict.fromkeys(keys.intersection(_self_sizing_buffers(module)))

    def objection(state: Any) -> str | None:
        if not isinstance(state, dict):
            return "the checkpoint does not hold a module's state here"
        extra = [key for key in state if key not in keys]
        return f"only the checkpoint has {', '.join(map(repr, extra))}" if extra else None

    return Stateful("state_dict", get, set_, template, objection, places_arrays=True, required=template)


def unwrapped(module: Any) -> Any:
    """The model inside DDP and `torch.compile`, so that its keys are the same with and without them."""
    compiled = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", ())
    while True:
        if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            module = module.module
        elif isinstance(module, compiled):
            module = module._orig_mod
        else:
            return module


def parts_of(module: Any) -> list[Any]:
    """The submodules and the arrays that `module_state` stores, found without gathering any shard."""
    totals = [each for metric in _metrics(module).values() for each in metric.metric_state.values()]
    return [*module.modules(), *module.parameters(), *module.buffers(), *totals]


def attributes_of(module: Any) -> Iterator[tuple[str, Attributes]]:
    """Modes, settings such as a dropout rate, buffers that are not persistent, and the user's attributes."""
    metrics = _metrics(module := unwrapped(module))
    for name, part in module.named_modules():
        source = type(part).__module__
        if is_user_module(source) and name not in metrics:
            yield name, Attributes(vars(part), _is_users_attribute)
        elif source.startswith("torch.nn."):
            yield name, Attributes(vars(part), functools.partial(_is_setting, part._buffers))
        else:  # there a flag may stand for set-up that a new process has yet to do
            yield name, Attributes(vars(part), _is_mode)
        if transient := frozenset(part._non_persistent_buffers_set):
            yield f"{name}.", Attributes(part._buffers, functools.partial(_is_among, transient))


def _is_among(names: frozenset[str], name: str, value: Any) -> bool:
    return name in names


def _is_mode(name: str, value: Any) -> bool:
    return name == "training"


def _is_setting(buffers: dict[str, Any], name: str, value: Any) -> bool:
    is_pruned = f"{name}_mask" in buffers  # further pruning ranks it as the last forward pass has left it
    return is_pruned or (type(value) in (bool, int, float, type(None)) and not name.startswith("_"))


def _is_users_attribute(name: str, value: Any) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else value
    return name not in _OWN_ATTRIBUTES and not (isinstance(first, torch.nn.Parameter) or callable(first))


def _self_sizing_buffers(module: Any) -> Iterator[str]:
    """Buffers that their module may resize as it loads them, as quantization's observers do."""
    ordinary = (torch.nn.Module._load_from_state_dict, torch.nn.BatchNorm1d._load_from_state_dict)
    for prefix, part in module.named_modules(remove_duplicate=False):
        if type(part)._load_from_state_dict not in ordinary:
            yield from (name for name, _ in part.named_buffers(prefix, recurse=False))


def _metrics(module: Any) -> dict[str, Any]:
    if (kind := getattr(sys.modules.get("torchmetrics"), "Metric", None)) is None:
        return {}
    return {name: part for name, part in module.named_modules() if isinstance(part, kind)}


def _totals(metric: Any) -> tuple[int, dict[str, Any]]:
    return metric.update_count, metric.metric_state


def _set_totals(metric: Any, update_count: int, totals: dict[str, Any]) -> None:
    def placed(value: Any) -> Any:
        return value.to(metric.device, copy=True) if torch.is_tensor(value) else value

    metric._update_count, metric._computed = update_count, None
    for name, total in totals.items():
        setattr(metric, name, list(map(placed, total)) if isinstance(total, list) else placed(total))
