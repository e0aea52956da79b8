"""The buckets in which DDP sums its gradients, which are in no `state_dict`.

DDP arranges them anew after a process's first backward pass. So the first step after a resume would add in
another order than the same step of an unbroken run, which on three ranks changes the bits.
"""

import contextlib
import gc
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

_LEAST_RANKS = 3  # a sum of two does not depend on their order


def settle_buckets(state: Mapping[str, Any]) -> None:
    """Have each DDP model in `state` arrange them now. All ranks must call it."""
    for wrapper in filter(_will_rearrange, _wrappers_of(*state.values())):
        wrapper._has_rebuilt_buckets = wrapper.reducer._rebuild_buckets()  # true after the user's own warm-up
        if not (wrapper._has_rebuilt_buckets or _obstacle(wrapper)):
            _rehearse_backward(wrapper)


def flaw_of_buckets(value: Any) -> str | None:
    for wrapper in filter(_will_rearrange, _wrappers_of(value)):
        if obstacle := _obstacle(wrapper):
            fault = f"with {obstacle}, DDP sums in another order in the first steps after a resume"
            return f"{fault}. Above the block, take two backward passes through it, and zero the gradients"
    return None


def _wrappers_of(*values: Any) -> list[Any]:
    """Those in the models among `values`, or around them, in an order that all ranks share."""
    dist = torch.distributed
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() < _LEAST_RANKS:
        return []
    models = [each for each in values if isinstance(each, torch.nn.Module)]
    parts = {id(part): part for model in models for part in model.modules()}
    if _outside(parts):
        gc.collect()  # one that the program has dropped may linger on some ranks only
    parts |= _outside(parts)
    return [each for each in parts.values() if isinstance(each, DistributedDataParallel)]


def _outside(parts: dict[int, Any]) -> dict[int, Any]:
    """By the id of the part that it wraps, each wrapper that is not among the `parts` itself."""
    kinds = DistributedDataParallel, *DistributedDataParallel.__subclasses__()
    found = [each for each in gc.get_referrers(*kinds) if type(each) in kinds] if parts else []
    wrapping = {id(getattr(each, "module", None)): each for each in found if id(each) not in parts}
    return {key: each for key, each in wrapping.items() if key in parts}


def _will_rearrange(wrapper: Any) -> bool:
    never_does = wrapper._use_python_reducer or (wrapper.find_unused_parameters and not wrapper.static_graph)
    return not (never_does or wrapper._has_rebuilt_buckets) and wrapper.process_group.size() >= _LEAST_RANKS


def _obstacle(wrapper: Any) -> str | None:
    """What rules out a backward pass that is not the program's own."""
    if wrapper.static_graph:
        return "static_graph=True"
    if any(getattr(part, "sparse", False) is True for part in wrapper.modules()):
        return "sparse gradients"
    if any(hasattr(each, "_in_backward_optimizers") for each in wrapper.parameters()):
        return "an optimizer that steps in the backward pass"
    return None


def _rehearse_backward(wrapper: Any) -> None:
    """Autograd reaches the parameters last to first, as a real backward pass roughly does."""
    parameters = [each for each in wrapper.parameters() if each.requires_grad]
    gradients = [each.grad for each in parameters]
    for each in parameters:
        each.grad = None
    with torch.enable_grad(), _without_hooks(parameters):
        wrapper.reducer.prepare_for_forward()
        wrapper.reducer.prepare_for_backward([])
        torch.stack([(each * 0).sum().real.float().cpu() for each in parameters]).sum().backward()
    wrapper._has_rebuilt_buckets = wrapper.reducer._rebuild_buckets()
    for each, gradient in zip(parameters, gradients, strict=True):
        each.grad = gradient


@contextlib.contextmanager
def _without_hooks(parameters: list[Any]) -> Iterator[None]:
    """Autograd and the hooks' handles hold these very dicts, so they are emptied in place."""
    tables = [
        table for each in parameters for table in (each._backward_hooks, each._post_accumulate_grad_hooks)
    ]
    held = [(table, dict(table)) for table in tables if table]
    for table, _ in held:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in held:
            table.update(hooks)
