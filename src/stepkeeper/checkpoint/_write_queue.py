"""The writer's thread: work is done there in order, and one latch says when all of it is."""

import threading
from collections.abc import Callable

from stepkeeper._base import Background, Latch, in_forked_child
from stepkeeper.coordinator import arm_exit


class WriteQueue:
    done: Latch  # set when the work that was submitted last has ended

    def __init__(self) -> None:
        self._reset()
        in_forked_child.subscribe(self._reset)  # a child must not wait for its parent's thread

    def submit(self, work: Callable[[], None]) -> Latch:
        """Return the latch that is set when `work` has ended. Any thread may call this."""
        done, unstarted = Latch(), threading.Lock()

        def call() -> None:
            if unstarted.acquire(blocking=False):
                try:
                    work()
                finally:
                    done.set()

        arm_exit()
        try:
            with self._submitting:
                self.done = done
                is_submitted = self._background.submit(call)
            if not is_submitted:
                call()
        except BaseException:  # a Ctrl-C, perhaps before the thread was told
            if unstarted.acquire(blocking=False):
                done.set()
            raise
        return done

    def close(self) -> None:
        """End the thread. More work would start another."""
        self._background.close()
        self._reset()

    def _reset(self) -> None:
        self.done, self._background = Latch(is_set=True), Background("stepkeeper-checkpoint")
        self._submitting = threading.RLock()
