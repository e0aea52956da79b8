"""What all parts of one attempt share: how far it is, and what has been asked of it."""

import contextlib
import threading
from collections.abc import Iterator
from time import monotonic_ns

from stepkeeper._ranks import Team
from stepkeeper.coordinator import Coordinator, Stop, control_of
from stepkeeper.looper import Schedule, Tick
from stepkeeper.stats import GpuMemory

from ._proposal import Request

NEVER = 2**62


class StepCounters:
    """Between two steps the driver compares two numbers, and does nothing more unless one is reached."""

    __slots__ = ("due_step", "epoch", "step", "total_steps", "waited_until_ns", "wake_ns")

    def __init__(self) -> None:
        self.step = self.epoch = 0  # how many are finished
        self.total_steps: int | None = None  # as far as it can be known
        self.due_step = 0  # the driver crosses a boundary at this step,
        self.wake_ns = 0  # or at the first one after this time
        self.waited_until_ns = 0

    @property
    def boundaries(self) -> int:
        """How many steps and epochs have ended. The ranks name a boundary by this number."""
        return self.step + self.epoch

    def resume(self, step: int, epoch: int) -> None:
        self.step, self.epoch = step, epoch

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Marks a wait for our own write or for other ranks, which the watchdog must not take for a stall."""
        self.waited_until_ns = NEVER
        try:
            yield
        finally:
            self.waited_until_ns = monotonic_ns()

    def alert(self) -> None:
        """Make the driver cross the next boundary. Safe from any thread and in a signal handler."""
        self.wake_ns = 0


class RunContext:
    """Any thread may make a request here. It waits until a meeting takes it up."""

    def __init__(self, counters: StepCounters, coord: Coordinator, team: Team) -> None:
        self.counters, self.coord, self.team, self.stats = counters, coord, team, coord.stats
        self.control = control_of(coord)
        self.gpu_memory = GpuMemory(coord.stats.series("step"))
        self._training_thread, self.training_thread_id = threading.current_thread(), threading.get_native_id()
        self.is_alone = team.size == 1
        self.leads = team.rank == 0  # of several ranks, this one speaks and keeps the run's files
        self.requests: set[Request] = set()
        self.finished_thens: dict[str, int] = {}  # by job, the step of the last `then` that has ended
        self.must_finish = False  # the training thread has asked, so no further step may run

    @property
    def stop(self) -> Stop:
        return self.control.stop

    def on_training_thread(self) -> bool:
        return threading.current_thread() is self._training_thread

    def request(self, request: Request) -> None:
        if request is Request.FINISH and self.on_training_thread():
            self.must_finish = True
        self.requests.add(request)
        self.counters.alert()

    def tick(self, name: str, timer: Schedule | None = None) -> Tick:
        return Tick(self.stats.series(name), timer, self.stop.is_clean)
