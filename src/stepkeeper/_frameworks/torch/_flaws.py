"""What torch keeps where no checkpoint can reach, so that a run can say so."""

from collections.abc import Callable
from typing import Any

import torch

from ._distributed import flaw_of_communication
from ._stream_workers import flaw_of_workers


def flaw_of(value: Any) -> str | None:
    return flaw_of_communication(value) or _flaw_of_dropout(value) or flaw_of_workers(value)


def _flaw_of_dropout(value: Any) -> str | None:
    for part in value.modules() if isinstance(value, torch.nn.Module) else ():
        has_dropout = isinstance(part, torch.nn.RNNBase) and part.dropout and part.num_layers > 1
        if has_dropout and any(map(_runs_on_cudnn, part.parameters())):
            fault = f"its {type(part).__name__} has a dropout=, whose stream cuDNN starts over on a resume"
            return f"{fault}. Stack single layers, with nn.Dropout between them"
    return None


def _runs_on_cudnn(tensor: Any) -> bool:
    return bool(tensor.is_cuda and torch.backends.cudnn.enabled)


def on_backward_through(tensor: Any, callback: Callable[[], object]) -> None:
    def hook(gradient: Any) -> None:
        callback()

    if tensor.grad_fn:
        tensor.register_hook(torch.utils.hooks.unserializable_hook(hook))  # or `torch.save` would warn of it
