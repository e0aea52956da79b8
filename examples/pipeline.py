"""A producer and a consumer on a bounded queue. The end of the data, an error or Ctrl-C stops both."""

import contextlib
import queue
from collections.abc import Iterator

import numpy as np

from stepkeeper import Coordinator, LooperThread, OutOfRangeError

BATCHES = 500


class Pipeline:
    def __init__(self, source: Iterator[np.ndarray]) -> None:
        self.source = source
        self.batches: queue.Queue[np.ndarray | None] = queue.Queue(maxsize=8)
        self.rows = 0

    def produce(self, coord: Coordinator) -> None:
        # The producer must not raise OutOfRangeError: that would stop the consumer with batches still queued.
        batch = next(self.source, None)
        self.batches.put(batch)
        if batch is None:
            coord.wait_for_stop()

    def consume(self) -> None:
        batch = self.batches.get()
        if batch is None:
            raise OutOfRangeError
        self.rows += len(batch)

    def wake(self) -> None:
        """Make room for a producer that is blocked, and leave an end mark for a consumer that is."""
        with contextlib.suppress(queue.Empty):
            while True:
                self.batches.get_nowait()
        self.batches.put(None)


def main() -> None:
    rng = np.random.default_rng(0)
    pipeline = Pipeline(rng.normal(size=(32, 64)) for _ in range(BATCHES))
    with Coordinator() as coord:
        coord.stop_on_signals()
        coord.on_stop(pipeline.wake)
        LooperThread.loop(coord, None, pipeline.produce, args=[coord])
        LooperThread.loop(coord, None, pipeline.consume)
        coord.wait_for_stop()
    print(f"consumed {pipeline.rows} rows")
    print(coord.stats.summary())


if __name__ == "__main__":
    main()
