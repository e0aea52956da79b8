"""stepkeeper inside a trainer that owns the loop: PyTorch Ignite, through `end_step`."""

import argparse
from pathlib import Path

import torch
from ignite.engine import Engine, Events, create_supervised_trainer
from pytorch_digits import accuracy, load_tensors, new_model
from torchdata.stateful_dataloader import StatefulDataLoader

from stepkeeper import Run


def main(directory: Path, epochs: int) -> None:
    torch.manual_seed(0)
    training_data, held_out = load_tensors()
    # The trainer iterates over the loader, so the loader has to be one that knows its own place.
    loader = StatefulDataLoader(training_data, batch_size=32, shuffle=True)
    model = new_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    trainer = create_supervised_trainer(model, optimizer, torch.nn.functional.cross_entropy)

    @trainer.on(Events.ITERATION_COMPLETED)
    def end_step(engine: Engine) -> None:
        run.log(loss=engine.state.output)
        run.end_step()
        if run.should_stop():
            engine.terminate()

    def evaluate(step: int) -> None:
        run.log(accuracy=accuracy(model, held_out))

    state = {"model": model, "optimizer": optimizer, "trainer": trainer, "loader": loader}
    with Run(directory, state, save_every_secs=5) as run:
        print(f"starting at step {run.step}")
        run.every(evaluate, steps=len(loader))
        if run.step < epochs * len(loader):  # an Ignite engine that has finished would start over
            trainer.run(loader, max_epochs=epochs)
    print(f"held-out accuracy {accuracy(model, held_out):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", type=Path, default="runs/ignite-digits")
    parser.add_argument("--epochs", type=int, default=100)
    main(**vars(parser.parse_args()))
