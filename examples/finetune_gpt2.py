"""Fine-tune distilgpt2 on Python's own documentation, or on a text file, in a plain PyTorch loop.

It accumulates gradients, warms up, validates, stops early, and exports the best checkpoint.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from torch.utils.data import DataLoader

from stepkeeper import Checkpointer, Run

BEST = ("val_loss", "min")


def load_passages(tokenizer: transformers.PreTrainedTokenizerBase, options: argparse.Namespace) -> tuple:
    """Passages of equal length to train on, and the end of the text held out."""
    text = options.text.read_text(encoding="utf-8") if options.text else "\n".join(topics.values())
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, dtype=torch.long)
    passages = tokens[: len(tokens) - len(tokens) % options.length].view(-1, options.length)
    if len(passages) < 2:
        raise SystemExit(f"the text has {len(tokens)} tokens, and needs at least {2 * options.length}")
    held_out = math.ceil(len(passages) / 50)
    return passages[:-held_out], passages[-held_out:]


def part_to_train(model: torch.nn.Module, blocks: int | None) -> torch.nn.Module:
    """The whole model, or its top blocks with all else frozen. Checkpoints need only this part."""
    if not blocks:
        return model
    model.requires_grad_(False)
    return model.transformer.h[-blocks:].requires_grad_(True)


@torch.no_grad()
def mean_loss(model: torch.nn.Module, passages: torch.Tensor, batch_size: int) -> float:
    model.eval()
    total = sum(model(batch, labels=batch).loss.item() * len(batch) for batch in passages.split(batch_size))
    model.train()
    return total / len(passages)


def train(model: torch.nn.Module, trained: torch.nn.Module, data: tuple, options: argparse.Namespace) -> None:
    training_data, held_out = (passages.to(model.device) for passages in data)
    loader = DataLoader(training_data, batch_size=options.batch_size, shuffle=True)
    total_steps = options.epochs * math.ceil(len(loader) / options.accumulate)
    optimizer = torch.optim.AdamW(trained.parameters(), lr=options.learning_rate)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, total_steps // 10 + 1, total_steps)
    patience = {"best_loss": math.inf, "misses": 0}

    def validate(step: int) -> None:
        loss = mean_loss(model, held_out, options.batch_size)
        run.log(val_loss=loss)
        print(f"step {step:>5}  validation loss {loss:.4f}")
        patience["misses"] = 0 if loss < patience["best_loss"] else patience["misses"] + 1
        patience["best_loss"] = min(patience["best_loss"], loss)
        if patience["misses"] >= options.patience:
            run.finish()

    state = {"model": trained, "optimizer": optimizer, "schedule": schedule, "patience": patience}
    with Run(options.directory, state, save_every_secs=120, keep=1, keep_best=BEST) as run:
        print(f"starting at step {run.step}")
        run.every(validate, steps=options.validate_every)
        for _ in run.epochs(options.epochs):
            for batches in run.batches(loader, group=options.accumulate):
                passages, step_loss = sum(map(len, batches)), 0
                for batch in batches:
                    loss = model(batch, labels=batch).loss * len(batch) / passages
                    loss.backward()
                    step_loss += loss.detach()
                torch.nn.utils.clip_grad_norm_(trained.parameters(), 1)
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
                run.log(loss=step_loss, learning_rate=schedule.get_last_lr()[0])


def main(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model).to(options.device).train()
    trained = part_to_train(model, options.blocks)
    train(model, trained, load_passages(tokenizer, options), options)

    with Checkpointer(options.directory / "checkpoints", keep_best=BEST) as checkpoints:
        best_step = checkpoints.restore({"model": trained}, checkpoints.best_step())
    print(f"the best checkpoint is that of step {best_step}")
    if options.export:
        model.save_pretrained(options.export)
        tokenizer.save_pretrained(options.export)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", type=Path, default="runs/finetune-gpt2")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 model's name or folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on")
    parser.add_argument("--export", type=Path, help="a folder for the best model, for from_pretrained")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--blocks", type=int, help="train only this many top blocks; all take 1 GB a save")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--length", type=int, default=128, help="tokens in a passage")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--accumulate", type=int, default=4, help="batches in a step")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--validate-every", type=int, default=20, help="in steps")
    parser.add_argument("--patience", type=int, default=3, help="validations without a better loss")
    main(parser.parse_args())
