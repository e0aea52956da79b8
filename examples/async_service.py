"""An async service: a thread trains, a task sends heartbeats, and one stop ends both."""

import argparse

import anyio
import numpy as np

from stepkeeper import Coordinator, LooperTask, LooperThread


class Model:
    """Linear regression on a stream of random batches."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self.truth = self.rng.normal(size=32)
        self.weights = np.zeros(32)
        self.status = (0, float("inf"))  # replaced whole, so that a reader never sees a mix of two steps

    def train_step(self) -> None:
        x = self.rng.normal(size=(64, 32))
        error = x @ (self.weights - self.truth)
        self.weights -= 0.001 * x.T @ error / len(x)
        self.status = (self.status[0] + 1, float(np.mean(error**2)))


async def heartbeat(model: Model) -> None:
    step, loss = model.status
    await anyio.sleep(0.01)  # stands in for a request to a monitoring service
    print(f"heartbeat: step {step}, loss {loss:.4f}")


async def serve(seconds: float) -> None:
    model = Model()
    async with Coordinator() as coord, anyio.create_task_group() as tasks:
        coord.stop_on_signals()
        coord.stop_after(seconds)
        LooperThread.loop(coord, None, model.train_step)
        tasks.start_soon(LooperTask(coord, 0.2, heartbeat, args=[model]).run)
        await coord.join_async()  # here, so that a stuck task cannot hold the group for ever
    print(coord.stats.summary())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.0)
    parser.add_argument("--backend", choices=["asyncio", "trio"], default="asyncio")
    options = parser.parse_args()
    anyio.run(serve, options.seconds, backend=options.backend)
