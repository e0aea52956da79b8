"""Gradients that FSDP2 keeps to itself while their reduction is put off, as for accumulation."""

import sys
from collections.abc import Mapping
from typing import Any

import torch

from ._modules import unwrapped


class UnreducedGradients:
    """After `set_requires_gradient_sync(False)` they are whole, and in no parameter's `grad`."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        names: dict[Any, str] = {}
        for path, value in objects.items():
            for name, module in (
                unwrapped(value).named_modules() if isinstance(value, torch.nn.Module) else ()
            ):
                for at, group in enumerate(_groups_of(module)):
                    names.setdefault(group, f"{path}/{name}/{at}")
        self._groups = {name: group for group, name in names.items()}

    def get(self) -> dict[str, Any]:
        gradients = {}
        for name, group in self._groups.items():
            for at, parameter in enumerate(group.fsdp_params):
                gradient = parameter.unsharded_accumulated_grad
                if gradient is None and hasattr(parameter, "_unsharded_param"):
                    gradient = parameter._unsharded_param.grad
                if gradient is not None:
                    gradients[f"{name}/{at}"] = gradient
            # HSDP's, after `set_requires_all_reduce(False)`. It fits only the same ranks.
            if group._partial_reduce_output is not None:
                gradients[_partial_key(name, group)] = group._partial_reduce_output
        return gradients

    def set(self, gradients: Mapping[str, Any]) -> None:
        for name, group in self._groups.items():
            for at, parameter in enumerate(group.fsdp_params):
                # FSDP adds each later gradient to this, as autograd would have added it to `grad`.
                parameter.unsharded_accumulated_grad = gradients.get(f"{name}/{at}")
                if hasattr(parameter, "_unsharded_param"):
                    parameter._unsharded_param.grad = None
            group._partial_reduce_output = gradients.get(_partial_key(name, group))


def _groups_of(module: Any) -> list[Any]:
    kind: Any = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    if not isinstance(module, kind):
        return []
    state = module._get_fsdp_state()
    groups = vars(state).get("_fsdp_param_groups") or [state._fsdp_param_group]  # older versions have one
    return list(filter(None, groups))


def _partial_key(name: str, group: Any) -> str:
    return f"{name}/partial of {tuple(group.mesh_info.mesh.shape)}"
