"""A background job fails: everything stops tidily, and the program ends with the job's traceback."""

import errno
import time

from stepkeeper import Coordinator, LooperThread


class Trainer(LooperThread):
    step = 0

    def run_loop(self) -> None:
        time.sleep(0.002)  # stands in for a training step
        self.step += 1

    def stop_loop(self) -> None:
        print(f"the trainer stopped after step {self.step}")


def write_summary(trainer: Trainer) -> None:
    if trainer.step > 100:
        raise OSError(errno.ENOSPC, "No space left on device", "summaries.log")
    print(f"summary of step {trainer.step}")


def main() -> None:
    with Coordinator() as coord:
        trainer = Trainer(coord, None)
        trainer.start()
        LooperThread.loop(coord, 0.1, write_summary, args=[trainer])
        coord.wait_for_stop()
    print("exporting the model")  # never reached: leaving the block raises the OSError


if __name__ == "__main__":
    main()
