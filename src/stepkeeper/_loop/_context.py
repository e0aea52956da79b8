"""What all parts of one attempt share."""

import threading

from stepkeeper._loop._counters import StepCounters
from stepkeeper._loop._proposal import RankProposal
from stepkeeper._ranks import Team
from stepkeeper.coordinator import Coordinator, Stop, control_of
from stepkeeper.looper import Schedule, Tick
from stepkeeper.stats import GpuMemory


class Requests:
    """What the program or a command has asked for, until a meeting takes it up. Any thread may ask."""

    def __init__(self, counters: StepCounters) -> None:
        self._counters, self._training_thread = counters, threading.current_thread()
        self.save = self.finish = False
        self.must_finish = False  # the training thread has asked, so no further step may run

    def request_save(self) -> None:
        self.save = True
        self._counters.alert()

    def request_finish(self) -> None:
        if threading.current_thread() is self._training_thread:
            self.must_finish = True
        self.finish = True
        self._counters.alert()

    def clear(self, proposal: RankProposal) -> None:
        """Clear only the requests that `proposal` includes; a later one waits for the next meeting."""
        if proposal.save:
            self.save = False
        if proposal.finish:
            self.finish = False


class RunContext:
    def __init__(self, counters: StepCounters, coord: Coordinator, team: Team) -> None:
        self.counters, self.coord, self.team, self.stats = counters, coord, team, coord.stats
        self.control = control_of(coord)
        self.requests = Requests(counters)
        self.gpu_memory = GpuMemory(coord.stats.series("step"))
        self.is_alone = team.size == 1
        self.leads = team.rank == 0  # of several ranks, this one speaks and keeps the run's files

    @property
    def stop(self) -> Stop:
        return self.control.stop

    def tick(self, name: str, timer: Schedule | None = None) -> Tick:
        return Tick(self.stats.series(name), timer, self.stop.is_clean)
