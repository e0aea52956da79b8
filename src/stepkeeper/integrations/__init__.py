"""Callbacks for trainers that own the loop, and sinks for trackers. Each is imported on demand."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._keras import KerasCallback
    from ._lightning import LightningCallback
    from ._mlflow import MlflowSink
    from ._transformers import TransformersCallback
    from ._wandb import WandbSink

__all__ = ["KerasCallback", "LightningCallback", "MlflowSink", "TransformersCallback", "WandbSink"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    library = name.removesuffix("Callback").removesuffix("Sink").lower()
    return getattr(importlib.import_module(f"._{library}", __name__), name)
