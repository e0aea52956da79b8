"""One model trained by stepkeeper and by each of its peers.

Each peer saves every `save_every` steps and on SIGTERM, keeps three checkpoints, and resumes from the newest
whole one. All that is optional and costs time is off: logging, progress bars, gradient clipping.
"""

import functools
import hashlib
import io
import itertools
import shutil
import signal
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch._dynamo  # any optimizer imports it, which takes seconds that belong with the imports
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

KEEP = 3
OURS = "stepkeeper"

sys.modules["gcsfs"] = None  # Orbax brings it, and Lightning would spend most of a second on importing it
warnings.filterwarnings("ignore", "'set_vital' is deprecated")
torch.set_num_threads(1)  # leaves a core for background work, as training on an accelerator does


class Job(NamedTuple):
    widths: tuple[int, ...]
    batch_size: int
    epoch_steps: int
    epochs: int
    save_every: int | None  # None leaves stepkeeper to its defaults
    is_fused: bool = False  # a large model's plain AdamW spends a second on its temporaries

    @property
    def steps(self) -> int:
        return self.epochs * self.epoch_steps


OnStep = Callable[[int], object]  # is given the number of steps finished


class Model(nn.Module):
    on_forward: Callable[[], object] = staticmethod(lambda: None)

    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(*widths[:2]))
        for inputs, outputs in itertools.pairwise(widths[1:]):
            self.layers.extend([nn.ReLU(), nn.Dropout(0.1), nn.Linear(inputs, outputs)])

    def forward(self, features: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        self.on_forward()
        return {"loss": nn.functional.cross_entropy(self.layers(features), labels)}


def prepare(job: Job) -> tuple[Model, torch.optim.Optimizer, list[dict[str, torch.Tensor]]]:
    torch.manual_seed(0)
    features = torch.randn(job.batch_size * job.epoch_steps, job.widths[0])
    labels = features[:, : job.widths[-1]].argmax(dim=1)
    examples = [{"features": row, "labels": label} for row, label in zip(features, labels, strict=True)]
    model = Model(job.widths)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-3, fused=job.is_fused or None), examples


def shuffled(examples: list, job: Job) -> StatefulDataLoader:
    return StatefulDataLoader(examples, batch_size=job.batch_size, shuffle=True)


def train_step(model: Model, optimizer: torch.optim.Optimizer, batch: dict[str, torch.Tensor]) -> None:
    model(**batch)["loss"].backward()
    optimizer.step()
    optimizer.zero_grad()


def plain_loop(job: Job, folder: Path, on_step: OnStep) -> Model:
    model, optimizer, examples = prepare(job)
    loader = shuffled(examples, job)
    for epoch in range(job.epochs):
        for step, batch in enumerate(loader, epoch * job.epoch_steps + 1):
            train_step(model, optimizer, batch)
            on_step(step)
    return model


def with_stepkeeper(job: Job, folder: Path, on_step: OnStep) -> Model:
    from stepkeeper import Run

    model, optimizer, examples = prepare(job)
    loader, state = shuffled(examples, job), {"model": model, "optimizer": optimizer}
    with Run(folder, state, save_every_steps=job.save_every, keep=KEEP, progress=False) as run:
        for _ in run.epochs(job.epochs):
            for batch in run.batches(loader):
                train_step(model, optimizer, batch)
                on_step(run.step + 1)
    return model


def with_lightning(job: Job, folder: Path, on_step: OnStep, in_background: bool = False) -> Model:
    """Lightning raises on SIGTERM, which `save_on_exception` turns into a save.

    It resumes a stateful loader by itself. Its checkpoints hold no random state, and none is added here.
    """
    import lightning.pytorch as lightning

    model, optimizer, examples = prepare(job)

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return optimizer

        def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
            return self.model(**batch)["loss"]

    class Reporter(lightning.Callback):
        def on_train_batch_end(self, trainer: lightning.Trainer, *_: object) -> None:
            on_step(trainer.global_step)

    keeping = {"monitor": "step", "mode": "max", "save_top_k": KEEP}
    saving = lightning.callbacks.ModelCheckpoint(
        folder, "{step:09d}", every_n_train_steps=job.save_every, save_on_exception=True, **keeping
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=job.epochs,
        callbacks=[Reporter(), saving],
        plugins=[lightning.plugins.AsyncCheckpointIO()] if in_background else None,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(), shuffled(examples, job), ckpt_path=max(folder.glob("*.ckpt"), default=None))
    return model


def with_hugging_face(job: Job, folder: Path, on_step: OnStep) -> Model:
    """A just-in-time checkpoint follows SIGTERM by 3 s, in which training goes on. It has its own loader."""
    import transformers

    model, optimizer, examples = prepare(job)

    class Reporter(transformers.TrainerCallback):
        def on_step_end(
            self, args: object, state: transformers.TrainerState, *_: object, **__: object
        ) -> None:
            on_step(state.global_step)

    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        num_train_epochs=job.epochs,
        per_device_train_batch_size=job.batch_size,
        save_steps=job.save_every,
        save_total_limit=KEEP,
        enable_jit_checkpoint=True,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        remove_unused_columns=False,
        logging_strategy="no",
        logging_nan_inf_filter=False,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        data_collator=torch.utils.data.default_collate,
        train_dataset=examples,
        callbacks=[Reporter()],
        optimizers=(optimizer, None),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    # `resume_from_checkpoint=True` would take a folder that a kill cut short. This file is written last.
    whole = [path.parent for path in folder.glob("checkpoint-*/trainer_state.json")]
    newest = max(whole, key=lambda path: int(path.name.removeprefix("checkpoint-")), default=None)
    trainer.train(resume_from_checkpoint=newest and str(newest))
    return model


def with_async_save(job: Job, folder: Path, on_step: OnStep) -> Model:
    """A plain loop around `torch.distributed.checkpoint`, with the stager that keeps its buffers."""
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def state() -> dict:
        weights, moments = get_state_dict(model, optimizer)
        rest = io.BytesIO()
        torch.save((step, loader.state_dict(), torch.get_rng_state()), rest)
        return {"model": weights, "optimizer": moments, "rest": rest.getvalue()}

    def whole_checkpoints() -> list[Path]:
        return sorted(path.parent for path in folder.glob("*/.metadata"))

    def prune(_: object) -> None:
        for old in whole_checkpoints()[:-KEEP]:
            shutil.rmtree(old, ignore_errors=True)

    model, optimizer, examples = prepare(job)
    loader, step, writing, signals = shuffled(examples, job), 0, None, []
    signal.signal(signal.SIGTERM, lambda signum, frame: signals.append(signum))
    for newest in whole_checkpoints()[-1:]:
        saved = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True), rest=b"")
        checkpoint.load(saved, checkpoint_id=newest)
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        step, place, random_state = torch.load(io.BytesIO(saved["rest"]), weights_only=False)
        loader.load_state_dict(place)
        torch.set_rng_state(random_state)
    options = StagingOptions(
        use_pinned_memory=False, use_shared_memory=False, use_async_staging=False, use_non_blocking_copy=False
    )
    stager = DefaultStager(options)
    while step < job.steps:
        for batch in loader:
            train_step(model, optimizer, batch)
            on_step(step := step + 1)
            if step % job.save_every == 0 or signals:
                if writing:
                    writing.result()
                name = folder / f"{step:09d}"
                writing = checkpoint.async_save(state(), checkpoint_id=name, async_stager=stager)
                writing.add_done_callback(prune)
            if signals:
                writing.result()
                sys.exit(128 + signal.SIGTERM)
    if writing:
        writing.result()
    return model


class Contender(NamedTuple):
    train: Callable[[Job, Path, OnStep], Model]
    module: str


CONTENDERS = {
    OURS: Contender(with_stepkeeper, "stepkeeper._run"),
    "Lightning": Contender(with_lightning, "lightning.pytorch"),
    "Lightning, async": Contender(functools.partial(with_lightning, in_background=True), "lightning.pytorch"),
    "Hugging Face": Contender(with_hugging_face, "transformers.trainer"),
    "async_save": Contender(with_async_save, "torch.distributed.checkpoint.state_dict"),
}


def digest(model: Model) -> str:
    return hashlib.sha256(nn.utils.parameters_to_vector(model.parameters()).detach().numpy()).hexdigest()
