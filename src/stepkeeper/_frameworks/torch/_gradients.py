"""What training changes in parameters beside their values: `requires_grad`, and gradients that wait."""

from collections.abc import Callable, Mapping
from typing import Any
from weakref import ref

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ._fsdp import UnreducedGradients
from ._modules import unwrapped

_Reference = Callable[[], Any]
# An optimizer's last step: its number, the optimizer, a parameter, and its gradient with that one's version.
# It is a bare tuple, since one is made in every step.
_Update = tuple[int, _Reference, _Reference, _Reference, int]


def _is_last_word(update: _Update, step: int) -> bool:
    """Whether it came in the step that has just ended, and no backward pass came after it."""
    updated_at, _, parameter, gradient_then, version = update
    gradient: Any = getattr(parameter(), "grad", None)
    is_untouched = gradient is not None and gradient is gradient_then()
    return is_untouched and gradient._version == version and updated_at >= step - 1


class ParameterState:
    """A `HiddenState`. Gradients that an optimizer has used are zeroed before they count again."""

    def __init__(self, objects: Mapping[str, Any], step: Callable[[], int]) -> None:
        names = _names_by_place(objects) | names_of_parameters(objects)
        self._parameters = {name: each for each, name in names.items()}
        self._unreduced = UnreducedGradients(objects)
        self._step = step
        self._trainable: dict[str, bool] = {}
        self._toggled: set[str] = set()
        self._keeps_spent = False
        self._updates: dict[int, _Update] = {}  # by the optimizer's id
        self._hook = register_optimizer_step_post_hook(self._note_update) if self._parameters else None
        self.begin_training(zeroes_gradients=True)

    def begin_training(self, zeroes_gradients: bool) -> None:
        self._keeps_spent = not zeroes_gradients
        for name, parameter in self._parameters.items():
            if name not in self._toggled:
                self._trainable[name] = parameter.requires_grad

    def get(self) -> dict[str, Any]:
        toggled, pending, zero = {}, {}, []
        spent = self._spent()
        for name, parameter in self._parameters.items():
            if parameter.requires_grad != self._trainable[name] or name in self._toggled:
                toggled[name] = parameter.requires_grad
            if (gradient := parameter.grad) is None:
                continue
            if id(parameter) in spent or _is_zero(gradient):
                zero.append(name)
            else:
                pending[name] = _dense_parts(gradient)
        return {
            "requires_grad": toggled,
            "pending": pending,
            "zero": "\n".join(zero),
            "unreduced": self._unreduced.get(),
        }

    def template(self) -> dict[str, Any]:
        return {"pending": self._parameters}

    def set(self, state: dict[str, Any]) -> None:
        self._toggled.update(state["requires_grad"])
        self._unreduced.set(state.get("unreduced", {}))
        zero = set(state["zero"].split("\n"))
        for name, parameter in self._parameters.items():
            if (
                trainable := state["requires_grad"].get(name, self._trainable[name])
            ) != parameter.requires_grad:
                parameter.requires_grad_(trainable)
            if name in state["pending"]:
                _set_gradient(parameter, state["pending"][name])
            elif name not in zero:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.detach().zero_()
            else:
                parameter.grad = torch.zeros_like(parameter)  # with None, an optimizer would pass it over

    def close(self) -> None:
        if self._hook:
            self._hook.remove()

    def _note_update(self, optimizer: Any, args: object, kwargs: object) -> None:
        if torch.compiler.is_compiling():
            return
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    self._updates[id(optimizer)] = (
                        self._step(),
                        ref(optimizer),
                        ref(parameter),
                        ref(gradient),
                        gradient._version,
                    )
                    return

    def _spent(self) -> frozenset[int]:
        self._updates = {key: update for key, update in self._updates.items() if update[1]() is not None}
        updates = [(update[1](), update) for update in self._updates.values()]
        # Under a Join, the optimizer of a rank that is out of data steps again with its last gradients.
        if any(hasattr(each, "_join_config") and each._join_config.enable for each, _ in updates):
            return frozenset()
        step = self._step()
        optimizers = [each for each, update in updates if each and _is_last_word(update, step)]
        groups = [group for each in optimizers for group in each.param_groups if not self._keeps_spent]
        return frozenset(id(parameter) for group in groups for parameter in group["params"])


def names_of_parameters(objects: Mapping[str, Any]) -> dict[Any, str]:
    """By their places in a state. The names are the same with and without DDP and `torch.compile`."""
    names: dict[Any, str] = {}
    for path, value in objects.items():
        if isinstance(value, torch.nn.Module):
            for name, parameter in unwrapped(value).named_parameters():
                names.setdefault(parameter, f"{path}/{name}")
        elif isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf:
            names.setdefault(value, path)
    return names


def _names_by_place(objects: Mapping[str, Any]) -> dict[Any, str]:
    """For a parameter that only an optimizer holds, such as a learned temperature."""
    return {
        parameter: f"{path}/{number}/{at}"
        for path, value in objects.items()
        if isinstance(value, torch.optim.Optimizer)
        for number, group in enumerate(value.param_groups)
        for at, parameter in enumerate(group["params"])
    }


def _is_zero(gradient: Any) -> bool:
    # The ranks that share a sharded gradient must all store it, or none.
    return type(gradient) is torch.Tensor and not gradient.is_sparse and not gradient.any()


def _dense_parts(gradient: Any) -> Any:
    if not gradient.is_sparse:
        return gradient
    return gradient._indices(), gradient._values()  # coalescing would add them up in another order


def _set_gradient(parameter: Any, saved: Any) -> None:
    if isinstance(saved, tuple):
        parameter.grad = torch.sparse_coo_tensor(*saved, parameter.shape, check_invariants=True)
    elif parameter.grad is None or parameter.grad.is_sparse:
        parameter.grad = saved
    else:
        parameter.grad.detach().copy_(saved)  # a CUDA graph or DDP's bucket would go on using this one
