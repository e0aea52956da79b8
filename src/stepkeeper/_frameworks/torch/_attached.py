"""The code that a program attaches to a model or an optimizer: hooks, functions and bare layers."""

import functools
import types
import zlib
from collections.abc import Iterator
from typing import Any

import torch

from stepkeeper._base import inside_partials, is_user_module

from ._modules import unwrapped

_FUNCTIONS = frozenset({types.FunctionType, types.BuiltinFunctionType, types.MethodType, functools.partial})


def attached_code(value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, torch.optim.Optimizer):
        for name in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"):
            yield from _hooks("", vars(value).get(name))
    if not isinstance(value, torch.nn.Module):
        return
    for path, part in unwrapped(value).named_modules():
        attributes = vars(part)
        if not (part._parameters or part._modules):  # any other that is swapped shows in the model's state
            yield path, f"the layer {type(part).__name__}"
        if not _FUNCTIONS.isdisjoint(map(type, attributes.values())):
            for name, each in list(attributes.items()):
                if type(each) in _FUNCTIONS:
                    yield path, f"{name} = {_name(inside_partials(each))}"
        for table in (
            part._forward_pre_hooks,
            part._forward_hooks,
            part._backward_pre_hooks,
            part._backward_hooks,
        ):
            if table:
                yield from _hooks(path, table)
        for name, each in part._parameters.items():
            for table in () if each is None else (each._backward_hooks, each._post_accumulate_grad_hooks):
                if table:
                    yield from _hooks(f"{path}.{name}".lstrip("."), table)


def _hooks(path: str, table: dict[int, Any] | None) -> list[tuple[str, str]]:
    """Only the user's own, since libraries add and remove theirs as they go."""
    hooks = map(inside_partials, list(table.values()) if table else ())
    own = [each for each in hooks if is_user_module(getattr(each, "__module__", None) or "builtins")]
    return [(path, f"the hook {_name(each)}") for each in own]


def _name(function: Any) -> str:
    name = str(getattr(function, "__name__", type(function).__name__))
    if name != "<lambda>":
        return name
    code = function.__code__
    constants = [each for each in code.co_consts if type(each) in (int, float, str)]
    return f"lambda #{zlib.crc32(repr((code.co_code, code.co_names, constants)).encode()):08x}"
