"""Gradients that FSDP2 keeps to itself while their reduction is put off, as for accumulation."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ._modules import unwrapped

# In newer versions, where each parameter lies in a group's partly reduced gradients.
_PLACES = "_partial_reduce_output_layout"


class UnreducedGradients:
    """After `set_requires_gradient_sync(False)` they are whole, and in no parameter's `grad`."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        names: dict[Any, str] = {}
        for path, module in _sharded_modules(objects):
            for at, group in enumerate(_groups_of(module)):
                names.setdefault(group, f"{path}/{at}")
        self._groups = {name: group for group, name in names.items()}

    def get(self) -> dict[str, Any]:
        gradients: dict[str, Any] = {}
        for name, group in self._groups.items():
            for at, parameter in enumerate(group.fsdp_params):
                if (gradient := _gradient_of(parameter)) is not None:
                    gradients[f"{name}/{at}"] = gradient
            # HSDP's, after `set_requires_all_reduce(False)`. It fits only the same ranks.
            if group._partial_reduce_output is not None:
                places = [vars(group).get(_PLACES, {}).get(each) for each in group.fsdp_params]
                gradients[_partial_key(name, group)] = group._partial_reduce_output, places
        return gradients

    def set(self, gradients: Mapping[str, Any]) -> None:
        for name, group in self._groups.items():
            for at, parameter in enumerate(group.fsdp_params):
                _set_gradient(parameter, gradients.get(f"{name}/{at}"))
            group._partial_reduce_output, places = gradients.get(_partial_key(name, group), (None, []))
            if _PLACES in vars(group):
                pairs = zip(group.fsdp_params, places, strict=False)
                vars(group)[_PLACES] = {parameter: place for parameter, place in pairs if place}


class _GradientToCome(NamedTuple):
    """Stands in for `init_unsharded_param`, since there is no whole parameter until that is called."""

    parameter: Any
    gradient: Any

    def __call__(self) -> None:
        del self.parameter.init_unsharded_param
        self.parameter.init_unsharded_param()
        self.parameter._unsharded_param.grad = self.gradient


def _gradient_of(parameter: Any) -> Any:
    if isinstance(parameter.init_unsharded_param, _GradientToCome):
        return parameter.init_unsharded_param.gradient
    if parameter.unsharded_accumulated_grad is None and hasattr(parameter, "_unsharded_param"):
        return parameter._unsharded_param.grad
    return parameter.unsharded_accumulated_grad


def _set_gradient(parameter: Any, gradient: Any) -> None:
    vars(parameter).pop("init_unsharded_param", None)
    # Older versions add each gradient to this attribute. Newer ones leave the adding to autograd.
    if "unsharded_accumulated_grad" in vars(parameter):
        parameter.unsharded_accumulated_grad, gradient = gradient, None
    if hasattr(parameter, "_unsharded_param"):
        parameter._unsharded_param.grad = gradient
    elif gradient is not None:
        parameter.init_unsharded_param = _GradientToCome(parameter, gradient)


def _sharded_modules(objects: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    if (kind := getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)) is None:
        return
    for path, value in objects.items():
        if isinstance(value, torch.nn.Module):
            modules = unwrapped(value).named_modules()
            yield from ((f"{path}/{name}", each) for name, each in modules if isinstance(each, kind))


def _groups_of(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    groups = vars(state).get("_fsdp_param_groups") or [state._fsdp_param_group]  # older versions have one
    return list(filter(None, groups))


def _partial_key(name: str, group: Any) -> str:
    return f"{name}/partial of {tuple(group.mesh_info.mesh.shape)}"
