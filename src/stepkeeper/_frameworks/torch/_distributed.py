"""torch.distributed: its ranks as a team, and DDP's buckets, which are in no `state_dict`."""

import os
from datetime import timedelta
from typing import Any

import torch

from stepkeeper._ranks import Ranks, Team, TrainingThread

TIMEOUT_VARIABLE = "STEPKEEPER_RANK_TIMEOUT_SECS"
SILENCE_SECS = 120.0


def distributed_team(training: TrainingThread) -> Team | None:
    dist = torch.distributed
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return None
    store = dist.distributed_c10d._get_default_store()

    def connect() -> Any:
        # Each clone is a connection of its own, so ours never hold up the process group's.
        client = store.clone()
        client.set_timeout(timedelta(days=3650))
        return client

    return Ranks(connect, dist.get_rank(), dist.get_world_size(), training, _silence_secs())


def _silence_secs() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE, "").strip()
    try:
        secs = float(text or SILENCE_SECS)
    except ValueError:
        secs = 0
    if not secs > 0:
        raise ValueError(f"{TIMEOUT_VARIABLE} must be a number of seconds above 0; got {text!r}")
    return secs


def replicas_of(value: Any) -> int | None:
    if not isinstance(value, torch.nn.Module):
        return None
    wrappers = (
        each for each in value.modules() if isinstance(each, torch.nn.parallel.DistributedDataParallel)
    )
    return next((each.process_group.size() for each in wrappers), 1)


def flaw_of_communication(value: Any) -> str | None:
    hooks = value._comm_hooks if isinstance(value, torch.nn.parallel.DistributedDataParallel) else ()
    for _, state in hooks:
        if hasattr(state, "iter"):  # as those of PowerSGD and of local SGD have
            return f"has a communication hook, whose {type(state).__name__} starts over on a resume"
    return None


def is_of_pipeline(value: Any) -> bool:
    return type(value).__module__.startswith("torch.distributed.pipelining")


def settle_buckets(state: Any) -> None:
    """Fix now the buckets in which each DDP model in `state` sums its gradients. All ranks must call it.

    DDP arranges them anew after a process's first backward pass. So the first step after a resume would
    add in another order than the same step of an unbroken run, which on three ranks changes the bits.
    """
    for value in state.values():
        for module in value.modules() if isinstance(value, torch.nn.Module) else ():
            if isinstance(module, torch.nn.parallel.DistributedDataParallel) and _will_rearrange(module):
                _rehearse_backward(module)


def _will_rearrange(model: Any) -> bool:
    if model.find_unused_parameters or model.static_graph or model._use_python_reducer:
        return False
    sparse = any(getattr(part, "sparse", False) is True for part in model.modules())
    if model.process_group.size() < 3 or model._has_rebuilt_buckets or sparse:
        return False
    model._has_rebuilt_buckets = model.reducer._rebuild_buckets()  # true after a warm-up step of the user's
    # A hook, such as an optimizer that steps in backward, must not see our rehearsal.
    hooked = (
        each._backward_hooks or each._post_accumulate_grad_hooks or hasattr(each, "_in_backward_optimizers")
        for each in model.parameters()
    )
    return not model._has_rebuilt_buckets and not any(hooked)


def _rehearse_backward(model: Any) -> None:
    """Autograd reaches the parameters last to first, as a real backward pass roughly does."""
    parameters = [each for each in model.parameters() if each.requires_grad]
    gradients = [each.grad for each in parameters]
    for each in parameters:
        each.grad = None
    with torch.enable_grad():
        model.reducer.prepare_for_forward()
        model.reducer.prepare_for_backward([])
        torch.stack([(each * 0).sum().real.float().cpu() for each in parameters]).sum().backward()
    model._has_rebuilt_buckets = model.reducer._rebuild_buckets()
    for each, gradient in zip(parameters, gradients, strict=True):
        each.grad = gradient
