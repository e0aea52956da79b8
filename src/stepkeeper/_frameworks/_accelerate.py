"""Hugging Face Accelerate: its loaders, which look one batch ahead, and its count of accumulated batches."""

from collections.abc import Iterator
from typing import Any

import accelerate
from accelerate.data_loader import DataLoaderAdapter, DataLoaderShard

from ._adapter import Adapter, Stateful, StateObjects


class AccelerateAdapter(Adapter):
    library = "accelerate"

    def stateful(self, value: Any, objects: StateObjects) -> Stateful | None:
        if isinstance(value, accelerate.Accelerator):
            return _accelerator_state(value)
        if _is_loader(value) and not value.use_stateful_dataloader:  # its own `state_dict` raises
            return Stateful("state_dict", dict, lambda state: None)
        return None

    def is_saved_unasked(self, value: Any) -> bool:
        return isinstance(value, accelerate.Accelerator)

    def has_lossy_state(self, loader: Any) -> bool:
        return _is_loader(loader)

    def wrapped_loader(self, loader: Any) -> tuple[Any, int] | None:
        is_one_for_one = type(loader) is DataLoaderShard and not loader.skip_batches
        return (loader.base_dataloader, 1) if is_one_for_one else None

    def groups(self, loader: Any, batches: Iterator[Any], size: int) -> Iterator[list[Any]] | None:
        return _groups(loader, batches, size) if _is_loader(loader) else None


def _is_loader(value: Any) -> bool:
    return issubclass(type(value), DataLoaderAdapter)


def _accelerator_state(accelerator: Any) -> Stateful:
    def get() -> dict[str, Any]:
        scaler = accelerator.scaler.state_dict() if accelerator.scaler else None
        return {"step": accelerator.step, "sync_gradients": accelerator.sync_gradients, "scaler": scaler}

    def set_(state: dict[str, Any]) -> None:
        accelerator.step, accelerator.sync_gradients = state["step"], state["sync_gradients"]
        if accelerator.scaler and state["scaler"]:
            accelerator.scaler.load_state_dict(state["scaler"])

    return Stateful("accelerate.Accelerator", get, set_)


def _groups(loader: Any, batches: Iterator[Any], size: int) -> Iterator[list[Any]]:
    """`accumulate` updates at a loader's last batch, which it can tell only while that loader is open."""
    group = []
    for batch in batches:
        group.append(batch)
        if len(group) == size or loader.end_of_dataloader:
            yield _LastGroup(loader, group) if loader.end_of_dataloader else group
            group = []
    if group:
        yield group


class _LastGroup(list[Any]):
    """While it is iterated, the loader is at its end only for the last batch."""

    def __init__(self, loader: Any, batches: list[Any]) -> None:
        super().__init__(batches)
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        for at in range(len(self)):
            self._loader.end_of_dataloader = at == len(self) - 1
            yield self[at]


ADAPTER = AccelerateAdapter()
