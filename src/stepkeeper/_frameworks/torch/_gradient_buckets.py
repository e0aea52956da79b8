"""The buckets in which DDP sums its gradients, which are in no `state_dict`.

DDP arranges them anew after a process's first backward pass. So the first step after a resume would add in
another order than the same step of an unbroken run, which on three ranks changes the bits.
"""

import contextlib
import gc
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

_LEAST_RANKS = 3  # a sum of two does not depend on their order
_MOST_HELD = 200


def settle_buckets(objects: Iterable[Any]) -> None:
    """Have each DDP model arrange them now. All ranks must call it."""
    for wrapper in _unsettled(objects):
        wrapper._has_rebuilt_buckets = wrapper.reducer._rebuild_buckets()  # true after the user's own warm-up
        if not (wrapper._has_rebuilt_buckets or _obstacle(wrapper)):
            _rehearse_backward(wrapper)


def flaws_of_buckets(objects: Iterable[Any]) -> Iterator[tuple[str, str]]:
    """Once training has begun."""
    for wrapper in _unsettled(objects):
        fault, advice = (
            "sums in another order in the first steps after a resume",
            "Wrap the model above the block",
        )
        if obstacle := _obstacle(wrapper):
            fault = f"with {obstacle}, it {fault}"
            advice = "Above the block, take two backward passes through it, and zero the gradients"
        yield "DistributedDataParallel", f"{fault}. {advice}"


def _unsettled(objects: Iterable[Any]) -> list[Any]:
    """In an order that all ranks share. Not only the state's, which may have just the model inside."""
    dist = torch.distributed
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() < _LEAST_RANKS:
        return []
    in_reach = _reachable_from(objects)
    others = _on_the_heap() - in_reach
    if others:
        others.clear()  # or they would outlive the collection
        gc.collect()  # one that the program has dropped may linger on some ranks only
        others = _on_the_heap()
    # Wrappers that sort alike make the same collective calls, so their order does not matter.
    return sorted(in_reach | others, key=_signature)


def _reachable_from(objects: Iterable[Any]) -> set[Any]:
    """This finds those too that `gc.freeze` hides from a search of the heap."""
    found = set()
    seen = {id(each): each for each in objects}
    pending = list(seen.values())
    while pending:
        value = pending.pop()
        if issubclass(type(value), DistributedDataParallel) and _will_rearrange(value):
            found.add(value)
        for each in _held_by(value):
            if id(each) not in seen and gc.is_tracked(each):
                seen[id(each)] = each
                pending.append(each)
    return found


def _held_by(value: Any) -> Sequence[Any]:
    """Not what would lead to every library's globals, nor the items of a data set."""
    if type(value) is FunctionType:
        return value.__closure__ or ()
    if issubclass(type(value), type | ModuleType | FrameType):
        return ()
    held = gc.get_referents(value)
    return held if len(held) <= _MOST_HELD else ()


def _on_the_heap() -> set[Any]:
    kinds = DistributedDataParallel, *DistributedDataParallel.__subclasses__()
    return {each for each in gc.get_referrers(*kinds) if type(each) in kinds and _will_rearrange(each)}


def _signature(wrapper: Any) -> str:
    parameters = [(each.shape, each.dtype, each.requires_grad) for each in wrapper.parameters()]
    group = torch.distributed.get_process_group_ranks(wrapper.process_group)
    return repr((group, wrapper.process_group.group_name, wrapper.bucket_bytes_cap, parameters))


def _will_rearrange(module: Any) -> bool:
    if not (isinstance(module, DistributedDataParallel) and hasattr(module, "reducer")):
        return False
    never_does = module._use_python_reducer or (module.find_unused_parameters and not module.static_graph)
    if never_does or module._has_rebuilt_buckets or not _trained(module):
        return False
    return bool(module.process_group.size() >= _LEAST_RANKS)


def _trained(wrapper: Any) -> list[Any]:
    return [each for each in wrapper.parameters() if each.requires_grad]


def _obstacle(wrapper: Any) -> str | None:
    """What rules out a backward pass that is not the program's own."""
    if wrapper.static_graph:
        return "static_graph=True"
    if any(getattr(part, "sparse", False) is True for part in wrapper.modules()):
        return "sparse gradients"
    if any(hasattr(each, "_in_backward_optimizers") for each in wrapper.parameters()):
        return "an optimizer that steps in the backward pass"
    if len(_trained(wrapper)) < wrapper._get_ddp_logging_data()["num_parameter_tensors"]:
        return "parameters that were frozen after the wrapping"
    return None


def _rehearse_backward(wrapper: Any) -> None:
    """Autograd reaches the parameters last to first, as a real backward pass roughly does."""
    parameters = _trained(wrapper)
    gradients = [each.grad for each in parameters]
    for each in parameters:
        each.grad = None
    with torch.inference_mode(False), torch.enable_grad(), _without_hooks(parameters):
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
