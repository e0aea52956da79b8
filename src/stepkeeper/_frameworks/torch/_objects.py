"""Modules and optimizers: refusing a state before it is half loaded, and loading it exactly."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

from stepkeeper._base import log
from stepkeeper._frameworks._adapter import ShardedLike, Stateful

from ._shards import is_sharded


def module_state(module: Any) -> Stateful:
    module = _unwrapped(module)
    keys: set[str] = set()

    def template() -> Any:
        state = module.state_dict()
        keys.update(state)
        return state | dict.fromkeys(keys.intersection(_self_sizing_buffers(module)))

    def objection(state: Any) -> str | None:
        if not isinstance(state, dict):
            return "the checkpoint does not hold a module's state here"
        extra = [key for key in state if key not in keys]
        return f"only the checkpoint has {', '.join(map(repr, extra))}" if extra else None

    return Stateful("state_dict", module.state_dict, module.load_state_dict, template, objection, True)


def _self_sizing_buffers(module: Any) -> Iterator[str]:
    """Buffers that their module may resize as it loads them, as quantization's observers do."""
    ordinary = (torch.nn.Module._load_from_state_dict, torch.nn.BatchNorm1d._load_from_state_dict)
    for prefix, part in module.named_modules(remove_duplicate=False):
        if type(part)._load_from_state_dict not in ordinary:
            yield from (name for name, _ in part.named_buffers(prefix, recurse=False))


def _unwrapped(module: Any) -> Any:
    """The model inside DDP and `torch.compile`, so that its keys are the same with and without them."""
    compiled = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", ())
    while True:
        if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            module = module.module
        elif isinstance(module, compiled):
            module = module._orig_mod
        else:
            return module


def optimizer_state(optimizer: Any) -> Stateful:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]

    def template() -> Any:
        state = dict(optimizer.state_dict())
        # Moments are replaced, not overwritten, so the live ones need not match: only the parameters must.
        state["state"] = {at: ShardedLike(each) for at, each in enumerate(parameters) if is_sharded(each)}
        return state

    def objection(state: Any) -> str | None:
        if not isinstance(state, dict) or "param_groups" not in state:
            return None  # a subclass with a layout of its own
        saved = [len(group["params"]) for group in state["param_groups"]]
        live = [len(group["params"]) for group in optimizer.param_groups]
        if saved != live:
            return f"its groups hold {saved} parameters in the checkpoint and {live} in the state"
        # A newer torch only adds settings. Another optimizer has some more and some fewer.
        then, now = set(state["param_groups"][0]), set(optimizer.param_groups[0])
        if _is_builtin(optimizer) and set(optimizer.defaults) - then and then - now - _SCHEDULED:
            return f"the checkpoint has another kind of optimizer, with {sorted(then - now)}"
        for index, moments in state.get("state", {}).items():
            for name in _PER_ELEMENT.intersection(moments) if isinstance(index, int) else ():
                moment, shape = moments[name], parameters[index].shape
                if torch.is_tensor(moment) and moment.shape != shape and _is_builtin(optimizer):
                    return f"parameter {index} is {list(shape)}, and its saved {name} {list(moment.shape)}"
        return None

    def load(state: Any) -> None:
        before = _gpu_tensors(optimizer)
        optimizer.load_state_dict(state)
        # torch casts every floating moment to its parameter's dtype, which would round a float32 one.
        for index, moments in state.get("state", {}).items():
            loaded = optimizer.state.get(parameters[index], {}) if isinstance(index, int) else {}
            for name, moment in loaded.items():
                saved = moments.get(name)
                if torch.is_tensor(moment) and torch.is_tensor(saved) and moment.dtype != saved.dtype:
                    loaded[name] = saved.to(moment.device)
        _put_back(optimizer, before)

    return Stateful("state_dict", optimizer.state_dict, load, template, objection, True)


_SCHEDULED = frozenset({"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"})


def _tables(optimizer: Any) -> dict[int, dict[str, Any]]:
    """Each group's settings by its number, and each parameter's moments by its id."""
    moments = {id(each): table for each, table in optimizer.state.items() if isinstance(table, dict)}
    return dict(enumerate(optimizer.param_groups)) | moments


def _gpu_tensors(optimizer: Any) -> dict[tuple[int, str], Any]:
    return {
        (key, name): value
        for key, table in _tables(optimizer).items()
        for name, value in table.items()
        if type(value) is torch.Tensor and value.is_cuda
    }


def _put_back(optimizer: Any, before: dict[tuple[int, str], Any]) -> None:
    """Keep the loaded values in the tensors that were there: a CUDA graph would go on using those."""
    tables = _tables(optimizer)
    filled = set()
    for (key, name), old in before.items():
        new: Any = tables.get(key, {}).get(name)
        if type(new) is torch.Tensor and (new.shape, new.dtype) == (old.shape, old.dtype):
            # Groups may have shared one learning rate, and have different ones by now.
            if old.data_ptr() in filled and not torch.equal(old, new.to(old)):
                tables[key][name] = new.to(old)
                continue
            filled.add(old.data_ptr())
            with torch.no_grad():
                tables[key][name] = old.copy_(new)


# In torch's own optimizers, these have one element per element of the parameter.
_PER_ELEMENT = frozenset({"exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum"})


def _is_builtin(optimizer: Any) -> bool:
    return str(type(optimizer).__module__).startswith("torch.optim")


@contextlib.contextmanager
def reporting_overridden_settings(state: Any) -> Iterator[None]:
    """Around a restore: say so if it undoes an edit to an optimizer's settings, such as a lower rate."""
    optimizers = {name: value for name, value in state.items() if isinstance(value, torch.optim.Optimizer)}
    written = {name: _settings(optimizer) for name, optimizer in optimizers.items()}
    yield
    for name, optimizer in optimizers.items():
        changes = {
            f"{setting} is {saved!r}, not {written[name][group, setting]!r}": None
            for (group, setting), saved in _settings(optimizer).items()
            if written[name].get((group, setting), saved) != saved
        }
        if changes:
            advice = "To change a setting, do so inside the `with` block"
            log.warning(f"{name!r} goes on as it was saved: {'; '.join(changes)}. {advice}")


def _settings(optimizer: Any) -> dict[tuple[int, str], Any]:
    """The plain settings of each group, less those that a scheduler moves."""
    return {
        (index, setting): value
        for index, group in enumerate(optimizer.param_groups)
        for setting, value in group.items()
        if isinstance(value, int | float | tuple)
        and not (setting == "lr" and "initial_lr" in group)
        and not (setting in ("momentum", "betas") and "base_momentum" in group)
    }
