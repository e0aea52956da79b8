"""Optimizers: their state follows each parameter by its name, and their groups come back."""

from typing import Any

import torch

from stepkeeper._frameworks._adapter import ShardedLike, Stateful, StateObjects

from . import _zero
from ._gradients import names_of_parameters

# In an optimizer's state: a line for each parameter, with its place in the state or else nothing.
_NAMES = "(parameters)"


def optimizer_state(optimizer: Any, objects: StateObjects) -> Stateful:
    is_zero = _zero.is_zero(optimizer)

    def get() -> Any:
        names = names_of_parameters(objects())
        state = _zero.own_state(optimizer, names) if is_zero else optimizer.state_dict()
        if _is_standard(state) and names:
            state = {**state, _NAMES: "\n".join(names.get(each, "") for each in _parameters(optimizer))}
        return state

    def template() -> Any:
        state, names = dict(get()), names_of_parameters(objects())
        # Moments are replaced, not overwritten, so the live ones need not match: only the parameters must.
        keyed = [
            (key, each) for at, each in enumerate(_parameters(optimizer)) for key in (at, names.get(each))
        ]
        state["state"] = {key: ShardedLike(each) for key, each in keyed}
        if is_zero:
            state["state"] = _zero.template(optimizer, state["state"], names)
        return state

    def guide() -> Any:
        state = template()
        state["state"] |= get().get("state", {})
        return state

    def objection(state: Any) -> str | None:
        if not _is_standard(state):
            return None
        state, groups = _keyed_by_index(state), _saved_groups(optimizer, state, objects)
        return _misfit_of_groups(optimizer, state, groups) or _misfit_of_moments(optimizer, state, groups)

    def load(state: Any) -> None:
        local = optimizer.optim if is_zero else optimizer
        before = _gpu_tensors(local)
        if _is_standard(state):
            _load_standard(optimizer, _keyed_by_index(state), _saved_groups(optimizer, state, objects))
        else:
            optimizer.load_state_dict(state)
        _put_back(local, before)
        optimizer._opt_called = True  # or a scheduler that steps next would warn that it comes too early

    def required() -> dict[str, Any]:
        # Later groups may have been added by training, and a restore adds those again.
        return {
            f"a first group of {len(each['params'])} parameters": None for each in optimizer.param_groups[:1]
        }

    return Stateful(
        "state_dict", get, load, template, objection, places_arrays=True, required=required, guide=guide
    )


def _is_standard(state: Any) -> bool:
    """A subclass may have a layout of its own."""
    return isinstance(state, dict) and "param_groups" in state


def _parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _keyed_by_index(state: Any) -> Any:
    """The moments of a ZeroRedundancyOptimizer are saved under the names of their parameters."""
    if _NAMES not in state or not isinstance(state.get("state"), dict):
        return state
    indices = (index for group in state["param_groups"] for index in group["params"])
    named = dict(zip(state[_NAMES].split("\n"), indices, strict=False))
    return {**state, "state": {named.get(key, key): moments for key, moments in state["state"].items()}}


def _saved_groups(optimizer: Any, state: Any, objects: StateObjects) -> list[list[Any]]:
    """The live parameter for each saved one: by its name, or else by its place, or else None."""
    named = {name: each for each, name in names_of_parameters(objects()).items()} if _NAMES in state else {}
    names = iter(state.get(_NAMES, "").split("\n"))
    groups = []
    for at, saved in enumerate(state["param_groups"]):
        live = optimizer.param_groups[at]["params"] if at < len(optimizer.param_groups) else []
        by_place = live if len(live) == len(saved["params"]) else [None] * len(saved["params"])
        groups.append([named.get(next(names, ""), each) for each in by_place])
    return groups


def _misfit_of_groups(optimizer: Any, state: Any, groups: list[list[Any]]) -> str | None:
    live = [group["params"] for group in optimizer.param_groups]
    sizes = list(map(len, groups)), list(map(len, live))
    if sizes[0][: len(live)] != sizes[1] or any(each is None for group in groups for each in group):
        return f"its groups hold {sizes[0]} parameters in the checkpoint and {sizes[1]} in the state"
    for at, (saved, now) in enumerate(zip(groups, live, strict=False)):
        if set(saved) != set(now):
            return f"its group {at} holds other parameters in the checkpoint than in the state"
    # A newer torch only adds settings. Another optimizer has some more and some fewer.
    then, now = set(state["param_groups"][0]), set(optimizer.param_groups[0])
    if _is_builtin(optimizer) and set(optimizer.defaults) - then and then - now - SCHEDULED:
        return f"the checkpoint has another kind of optimizer, with {sorted(then - now)}"
    return None


def _misfit_of_moments(optimizer: Any, state: Any, groups: list[list[Any]]) -> str | None:
    for index, parameter in _by_index(state, groups).items() if _is_builtin(optimizer) else ():
        for name, moment in state.get("state", {}).get(index, {}).items():
            if name in _PER_ELEMENT and torch.is_tensor(moment) and moment.shape != parameter.shape:
                saved = f"its saved {name} {list(moment.shape)}"
                return f"parameter {index} is {list(parameter.shape)}, and {saved}"
    return None


def _by_index(state: Any, groups: list[list[Any]]) -> dict[Any, Any]:
    indices = [index for group in state["param_groups"] for index in group["params"]]
    return dict(zip(indices, (each for group in groups for each in group), strict=True))


def _load_standard(optimizer: Any, state: Any, groups: list[list[Any]]) -> None:
    del optimizer.param_groups[len(groups) :]  # going back to the start of an epoch that added some
    for added in groups[len(optimizer.param_groups) :]:
        optimizer.add_param_group({"params": added})
    parameters = _by_index(state, groups)
    indices = {parameter: index for index, parameter in parameters.items()}
    # torch pairs the saved indices with the live parameters in order, so list them in the live order.
    reordered = [
        {**saved, "params": [indices[each] for each in live["params"]]}
        for saved, live in zip(state["param_groups"], optimizer.param_groups, strict=True)
    ]
    own = {key: value for key, value in state.items() if key != _NAMES}
    if _zero.is_zero(optimizer):
        _zero.load(optimizer, own["state"], reordered, indices)
        optimizer = optimizer.optim
    else:
        optimizer.load_state_dict(own | {"param_groups": reordered})
    # torch casts every floating moment to its parameter's dtype, which would round a float32 one.
    for index, moments in state.get("state", {}).items():
        loaded = optimizer.state.get(parameters.get(index), {})
        for name, moment in loaded.items():
            saved = moments.get(name)
            if torch.is_tensor(moment) and torch.is_tensor(saved) and moment.dtype != saved.dtype:
                loaded[name] = saved.to(moment.device)


# What schedulers add to a group.
SCHEDULED = frozenset({"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"})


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
    local = optimizer.optim if _zero.is_zero(optimizer) else optimizer
    return str(type(local).__module__).startswith("torch.optim")
