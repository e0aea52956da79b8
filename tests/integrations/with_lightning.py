import lightning
import torch
from mishaps import befall, note

from stepkeeper.integrations import LightningCallback

DATA = torch.arange(24.0).reshape(8, 3) / 24


class Model(lightning.LightningModule):
    def __init__(self, mishaps, rate):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.mishaps, self.rate = torch.nn.Linear(3, 1), mishaps, rate

    def training_step(self, batch, index):
        if index % 2 == 0 and self.global_rank == 0:
            note("steps", self.global_step)
            befall(self.mishaps.get(str(self.global_step)))
        self.log("loss", loss := self.layer(DATA).square().mean())
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.layer(batch).square().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.rate)


def main(mishaps, resumes=True, rate=0.1, is_choosy=False, ranks=1, **options):
    """Three epochs of four steps."""
    keeper, model = LightningCallback("run", **options), Model(mishaps, rate)
    # No validation is good enough after the first, which is at step 2.
    choosy = (
        [lightning.pytorch.callbacks.EarlyStopping("val_loss", min_delta=9, patience=2)] if is_choosy else []
    )
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=3,
        accumulate_grad_batches=2,
        log_every_n_steps=1,
        callbacks=[keeper, *choosy],
        val_check_interval=4 if is_choosy else None,
        devices=ranks,
        strategy="ddp_fork" if ranks > 1 else "auto",
        use_distributed_sampler=False,
        **quiet,
    )
    loader = torch.utils.data.DataLoader(DATA)
    trainer.fit(model, loader, loader, ckpt_path=keeper.last_checkpoint if resumes else None)
    note("result", model.layer.weight.tolist())
