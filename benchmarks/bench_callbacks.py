"""What each callback adds to a step of its trainer, and what a sink adds to a step that logs.

A trainer's step takes hundreds of microseconds and varies by more than ten. So the trainer's own code that
calls callbacks is timed, in real training: with none, with one that does nothing, and with ours.
"""

import contextlib
import functools
import logging
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from unittest import mock

os.environ["KERAS_BACKEND"] = "torch"

import keras
import lightning
import numpy as np
import torch
import transformers
from harness import finish, interleave, report

from stepkeeper import Run, integrations

STEPS = 1000
ALLOWED_SECS = 10e-6


class Stopwatch:
    def __init__(self) -> None:
        self.secs = 0.0

    @contextlib.contextmanager
    def timing(self, owner: object, name: str, is_of_step: Callable[..., bool]) -> Iterator[None]:
        function = getattr(owner, name)

        def timed(*args: object, **kwargs: object) -> object:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            self.secs += (time.perf_counter() - start) * is_of_step(*args)
            return result

        with mock.patch.object(owner, name, timed):
            yield


def with_lightning(callbacks: list, folder: str) -> float:
    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch: torch.Tensor) -> torch.Tensor:
            self.log("loss", loss := self.layer(batch).sum())
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters())

    quiet = dict.fromkeys(
        ["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False
    )
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=callbacks, **quiet)
    watch, calls = Stopwatch(), lightning.pytorch.trainer.call
    with watch.timing(
        calls,
        "_call_callback_hooks",
        lambda _, hook, *rest: hook.endswith(("_batch_start", "_batch_end", "backward", "_step", "_grad")),
    ):
        trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(STEPS, 1)))
    return watch.secs


def with_transformers(callbacks: list, folder: str) -> float:
    class Model(torch.nn.Linear):
        def forward(self, x: torch.Tensor) -> dict:
            return {"loss": super().forward(x).sum()}

    options = {
        "per_device_train_batch_size": 1,
        "num_train_epochs": 1,
        "save_strategy": "no",
        "use_cpu": True,
    }
    arguments = transformers.TrainingArguments(folder, disable_tqdm=True, report_to="none", **options)
    data = [{"x": torch.ones(1)}] * STEPS
    trainer = transformers.Trainer(Model(1, 1), arguments, train_dataset=data, callbacks=callbacks)
    trainer.remove_callback(transformers.PrinterCallback)
    watch = Stopwatch()
    with watch.timing(
        trainer.callback_handler, "call_event", lambda event, *rest: "step" in event or event == "on_log"
    ):
        trainer.train()
    return watch.secs


def with_keras(callbacks: list, folder: str) -> float:
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    watch, calls = Stopwatch(), keras.callbacks.CallbackList
    with (
        watch.timing(calls, "on_train_batch_begin", lambda *_: True),
        watch.timing(calls, "on_train_batch_end", lambda *_: True),
    ):
        model.fit(np.ones((STEPS, 1)), np.ones((STEPS, 1)), batch_size=1, callbacks=callbacks, verbose=0)
    return watch.secs


def secs_per_step(train: Callable, make: Callable[[str], list]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return train(make(folder), folder) / STEPS


def callback(name: str, train: Callable, idle: type, ours: type) -> None:
    makers = {"none": lambda _: [], "idle": lambda _: [idle()], "ours": lambda folder: [ours(folder)]}
    times = interleave(
        {key: functools.partial(secs_per_step, train, make) for key, make in makers.items()}, 21
    )
    print(
        f"{name} spends {(times['idle'] - times['none']) * 1e6:.1f} us a step on a callback that does nothing"
    )
    report(f"{name}, our callback", times["ours"] - times["none"], "allowed", ALLOWED_SECS, 1)


def logging_step_secs(sinks: list) -> float:
    """Each step waits, as one does for a GPU."""
    with tempfile.TemporaryDirectory() as folder, Run(folder, sinks=sinks, progress=False) as run:
        start = time.perf_counter()
        for step in run.steps(STEPS):
            time.sleep(0.001)
            run.log(loss=step)
        return (time.perf_counter() - start) / STEPS


def sinks() -> None:
    slow = [lambda step, values: time.sleep(0.002)]
    times = interleave({"none": lambda: logging_step_secs([]), "slow": lambda: logging_step_secs(slow)}, 3)
    report("a step, with a sink that cannot keep up", times["slow"], "with none", times["none"], 1.05)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    callback("Lightning", with_lightning, lightning.Callback, integrations.LightningCallback)
    callback(
        "Hugging Face", with_transformers, transformers.TrainerCallback, integrations.TransformersCallback
    )
    callback("Keras", with_keras, keras.callbacks.Callback, integrations.KerasCallback)
    sinks()
    finish()
