"""The real protocol and step driver, one thread per rank, on a store in memory with random delays."""

import contextlib
import ctypes
import math
import random
import sys
import threading
import time

from stepkeeper import Coordinator, StopReason
from stepkeeper._data import Budget, DataPosition, Surroundings
from stepkeeper._loop._boundary import Boundary
from stepkeeper._loop._context import RunContext, StepCounters
from stepkeeper._loop._driver import StepDriver
from stepkeeper._ranks._ranks import Ranks

joined = threading.local()


class Server:
    def __init__(self):
        self.values, self.waiting = {}, {}
        self.lock = threading.Lock()
        self.operations = 0

    def admit(self, rank, key):
        """Comes before each change, for a server that plays a fault."""


class Client:
    def __init__(self, server, rank, rng, delay_secs):
        self.server, self.rank, self.rng, self.delay_secs = server, rank, rng, delay_secs

    @contextlib.contextmanager
    def operation(self):
        if self.delay_secs and self.rng.random() < 0.3:
            time.sleep(self.rng.random() * self.delay_secs)
        with self.server.lock:
            self.server.operations += 1
            yield self.server.values

    def set(self, key, value):
        self.server.admit(self.rank, key)
        with self.operation() as values:
            values[key] = value
            if arrived := self.server.waiting.pop(key, None):
                arrived.set()

    def get(self, key):
        with self.operation() as values:
            if key in values:
                return values[key]
            arrived = self.server.waiting.setdefault(key, threading.Event())
        arrived.wait()
        return self.server.values[key]

    def add(self, key, amount):
        if amount:
            self.server.admit(self.rank, key)
        with self.operation() as values:
            values[key] = values.get(key, 0) + amount
            return values[key]

    def check(self, keys):
        with self.operation() as values:
            return all(key in values for key in keys)

    def delete_key(self, key):
        self.server.admit(self.rank, key)
        with self.operation() as values:
            return values.pop(key, None) is not None


class NoStreams:
    capture = generators = staticmethod(dict)
    independent = contextlib.nullcontext


class Rank:
    def __init__(self, team, counters):
        self.team, self.counters, self.coord = team, counters, Coordinator()
        self.context = RunContext(counters, self.coord, team)
        self.boundary = Boundary(self.context, None, NoStreams(), None)
        around = Surroundings(NoStreams(), self.coord.stats, Budget(), False, bool, bool)
        self.driver = StepDriver(self.context, self.boundary, DataPosition(around), None)

    def stop(self, reason=None):
        self.context.stop.request(reason or StopReason("requested"))
        self.counters.alert()


@contextlib.contextmanager
def patient_threads(size):
    """Each thread that waits for the GIL wakes once per switch interval, so the interval grows with them.

    At Python's 5 ms, the wake-ups of 1,024 ranks can fill every core, and starve other processes too.
    """
    usual = sys.getswitchinterval()
    sys.setswitchinterval(max(usual, size / 1000))
    try:
        yield
    finally:
        sys.setswitchinterval(usual)


def _widen_futex_table():
    """Linux 6.17 gives a process 16 slots for its waiting threads, and searches one at every wake-up."""
    if sys.platform == "linux":
        futex_hash, set_slots = 78, 1
        ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (futex_hash, set_slots, 4096, 0, 0)))


def simulate(
    size,
    program,
    seed=0,
    delay_secs=0.0,
    server=None,
    timeout_secs=240,
    whole_runs=False,
    silence_secs=math.inf,
):
    """Each rank's result or error from `program(rank, rng)`. Fails if any rank hangs.

    With `whole_runs`, the program gets the rank's number and opens a `Run`, whose team `joined.team` makes.
    """
    server, results = server or Server(), [None] * size

    def main(number):
        rng = random.Random(f"{seed}/{number}")
        connect = lambda: Client(server, number, rng, delay_secs)  # noqa: E731
        joined.team = lambda counters: Ranks(connect, number, size, counters, silence_secs)
        if whole_runs:
            try:
                results[number] = program(number, rng)
            except BaseException as error:
                results[number] = error
            return
        team = joined.team(counters := StepCounters())
        try:
            results[number] = program(Rank(team, counters), rng)
            team.leave(None)
        except BaseException as error:
            results[number] = error
            team.leave(error)

    threads = [threading.Thread(target=main, args=(number,), daemon=True) for number in range(size)]
    deadline = time.monotonic() + timeout_secs
    _widen_futex_table()
    with patient_threads(size):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(deadline - time.monotonic())
    assert not any(thread.is_alive() for thread in threads), f"deadlock with seed {seed} on {size} ranks"
    return results


def operations_for(size, steps, stop):
    """Store operations while training, counted from a moment when all are in their first step."""
    server, counts = Server(), []

    def settle():
        counts.append(server.operations)

    pause = threading.Barrier(size, settle)

    def program(rank, rng):
        for step in rank.driver.steps(None):
            if stop:
                time.sleep(size / 1000)  # spinning ranks would starve the listeners of the GIL
            if step == 0 or step == steps:
                pause.wait()
                if step:
                    return
            if step == 0 and stop and rank.team.rank == 1:
                rank.stop()
        pause.wait()

    assert simulate(size, program, server=server) == [None] * size
    return counts[1] - counts[0]
