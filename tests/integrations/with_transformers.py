import torch
from mishaps import befall, note
from transformers import EarlyStoppingCallback, Trainer, TrainingArguments

from stepkeeper.integrations import TransformersCallback


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(3, 1))

    def forward(self, x):
        return {"loss": self.layer(x).square().mean()}


def main(mishaps, resumes=True, rate=0.1, is_choosy=False, **options):
    """Three epochs of four steps."""

    class Unlucky(Trainer):
        def training_step(self, *arguments):
            note("steps", self.state.global_step)
            befall(mishaps.get(str(self.state.global_step)))
            return super().training_step(*arguments)

    torch.manual_seed(0)
    data = [{"x": each} for each in torch.rand(8, 3)]
    # No evaluation is good enough after the first, which is at step 2.
    choosy = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "metric_for_best_model": "loss"}
    choosy |= {"label_names": ["x"], "restore_callback_states_from_checkpoint": True}
    arguments = TrainingArguments(
        "output",
        per_device_train_batch_size=2,
        logging_steps=1,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
        learning_rate=rate,
        **choosy if is_choosy else {},
    )
    keeper, model = TransformersCallback("run", **options), Model()
    trainer = Unlucky(
        model,
        arguments,
        train_dataset=data,
        eval_dataset=data,
        callbacks=[keeper, *[EarlyStoppingCallback(2, 9)] * is_choosy],
    )
    trainer.train(resume_from_checkpoint=keeper.last_checkpoint if resumes else None)
    note("result", model.layer[1].weight.tolist())
