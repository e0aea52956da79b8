"""Accelerate with LoRA adapters from peft, accumulating over groups of two batches."""

import sys

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from stepkeeper import Run


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj, self.head = nn.Linear(8, 16), nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.proj(x).relu())


def main():
    set_seed(8)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    loader = DataLoader(
        TensorDataset(torch.randn(32, 8), torch.randint(3, (32,))), batch_size=4, shuffle=True
    )
    model = get_peft_model(Classifier(), LoraConfig(r=2, lora_dropout=0.2, target_modules=["proj", "head"]))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.02)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=12)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

    with Run(sys.argv[1], {"model": model, "optimizer": optimizer, "scheduler": scheduler}) as run:
        for _ in run.epochs(3):
            model.train()
            for batches in run.batches(loader, group=2):
                for x, y in batches:
                    with accelerator.accumulate(model):
                        loss = nn.functional.cross_entropy(model(x), y)
                        accelerator.backward(loss)
                        if accelerator.sync_gradients:
                            accelerator.clip_grad_norm_(model.parameters(), 1.0)
                        optimizer.step()
                        scheduler.step()
                        optimizer.zero_grad()
                run.log(loss=loss)
    return [p.tolist() for p in accelerator.unwrap_model(model).parameters()]


if __name__ == "__main__":
    result = main()
