"""What a trainer's own checkpoint leaves out: the callback makes up for it, or says so."""

import contextlib
import signal

import pytest
from exact_support import Warnings

from stepkeeper import Preempted

torch = pytest.importorskip("torch")


def train_with_transformers(folder, stops=(), patience=None, **arguments):
    """Three epochs of four steps, of which the first evaluation is the best. Returns the steps taken."""
    transformers = pytest.importorskip("transformers")
    from stepkeeper.integrations import TransformersCallback

    class Model(torch.nn.Linear):
        def forward(self, x):
            if self.training:
                steps.append(trainer.state.global_step)
                if trainer.state.global_step in stops:
                    signal.raise_signal(signal.SIGTERM)
                return {"loss": super().forward(x).square().mean()}
            return {"loss": torch.tensor(float(trainer.state.global_step))}

    steps, data, keeper = [], [{"x": each} for each in torch.ones(8, 3)], TransformersCallback(folder)
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        load_best_model_at_end=True,
        label_names=["x"],
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
        **arguments,
    )
    stoppers = [transformers.EarlyStoppingCallback(patience)] if patience else []
    trainer = transformers.Trainer(
        Model(3, 1), arguments, train_dataset=data, eval_dataset=data, callbacks=[keeper, *stoppers]
    )
    with contextlib.suppress(Preempted):
        trainer.train(resume_from_checkpoint=keeper.last_checkpoint)
    return steps


def test_a_hugging_face_run_that_keeps_one_checkpoint_stays_finished(tmp_path):
    assert train_with_transformers(tmp_path, save_total_limit=1) == list(range(12))
    assert train_with_transformers(tmp_path, save_total_limit=1) == []
    assert {each.name for each in tmp_path.glob("checkpoint-*")} == {"checkpoint-2", "checkpoint-12"}
    assert train_with_transformers(tmp_path, save_total_limit=1, num_train_epochs=4) == [12, 13, 14, 15]


def test_hugging_faces_early_stopping_counts_on_over_stops(tmp_path):
    attempts = [train_with_transformers(tmp_path, stops=(4, 6), patience=3) for _ in range(3)]
    assert attempts == [[0, 1, 2, 3, 4], [5, 6], [7]]


def said_of_exactness(train):
    with Warnings() as said, contextlib.suppress(Preempted):
        train()
    return [each for each in said if "bit for bit" in each]


def test_a_resume_under_lightning_says_what_starts_over(tmp_path):
    lightning = pytest.importorskip("lightning")
    from stepkeeper.integrations import LightningCallback

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3, 1)

        def training_step(self, batch):
            if self.global_step == 1:
                signal.raise_signal(signal.SIGTERM)
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def train():
        keeper = LightningCallback(tmp_path)
        quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "logger": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=[keeper], **quiet)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(4, 3)), ckpt_path=keeper.last_checkpoint)

    first, resumed, finished = (said_of_exactness(train) for _ in range(3))
    assert (first, finished) == ([], [])
    assert "neither the random streams nor" in resumed[0]


def test_a_resume_under_keras_says_what_starts_over(tmp_path):
    pytest.importorskip("tensorflow")
    keras = pytest.importorskip("keras")
    from stepkeeper.integrations import KerasCallback

    def train():
        def stop_once(epoch, logs):
            if epoch == 0 and not (tmp_path / "trainer").exists():
                signal.raise_signal(signal.SIGTERM)

        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", run_eagerly=True)
        callbacks = [KerasCallback(tmp_path), keras.callbacks.LambdaCallback(on_epoch_end=stop_once)]
        model.fit(
            torch.ones(2, 3).numpy(), torch.ones(2, 1).numpy(), epochs=3, callbacks=callbacks, verbose=0
        )

    first, resumed, finished = (said_of_exactness(train) for _ in range(3))
    assert (first, finished) == ([], [])
    assert "goes on from the start of epoch 3" in resumed[0]
