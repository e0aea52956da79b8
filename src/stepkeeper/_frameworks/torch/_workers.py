"""The random streams inside a DataLoader's workers, which augmentation draws from.

A task goes to a worker through pickle, and so does its batch on the way back. Each can carry a little more,
which takes effect as it is unpickled: the states to go on from, and the states that loading it has left.
"""

import functools
import itertools
import math
import multiprocessing
import weakref
from collections.abc import Callable
from time import monotonic_ns
from typing import Any, NamedTuple, TypedDict

import torch
from torch.utils.data._utils import fetch

from stepkeeper._frameworks._loading import DataTools
from stepkeeper._frameworks._registry import stateful

from ._device_random import ON_DEVICES

# Fingerprints of batches that are loaded and not yet trained on, in memory that the workers share.
_SLOTS = 256
# A worker takes fingerprints for this many batches, and later only if loading takes this many times as long.
_TRIAL_BATCHES, _AFFORDABLE = 16, 50

_tokens = itertools.count(1)
_listeners: weakref.WeakValueDictionary[int, WorkerStreams] = weakref.WeakValueDictionary()
_States = dict[str, Any]


class WorkersState(TypedDict):
    streams: list[_States]  # of each worker, those that a new one would not have
    unsent: list[int]  # the workers that have had no task since a resume, and so still lack theirs
    drew: bool
    ahead: dict[int, int]  # by batch number, the fingerprints of those that were loaded in advance


class _Report(NamedTuple):
    worker: int
    streams: _States
    drew: bool
    fingerprint: int
    has_late_generator: bool


class WorkerStreams:
    """Follows the workers of one pass, from the training process."""

    def __init__(self, count: int, last: bool, tools: DataTools) -> None:
        """Workers that `last` beyond a pass were seeded in an earlier one, so all their streams are noted."""
        self._count, self._last, self._tools = count, last, tools
        self._token = next(_tokens)
        _listeners[self._token] = self
        self._streams: list[_States] = [{} for _ in range(count)]
        self._reports: dict[int, _Report] = {}
        self._expected: dict[int, int] = {}
        self._first = self._settled = 0
        self._first_sent = math.inf  # torchdata may have sent some tasks before the pass began
        self._unsent: set[int] = set()
        self.drew = self.has_late_generator = False
        self.doubt: str | None = None  # why the batches are not those of the unbroken run

    @property
    def knows_every_worker(self) -> bool:
        return len(self._unsent) == self._count and all(self._streams)

    def go_on_from(self, state: WorkersState, number: int, are_new: bool) -> None:
        """The workers were at `state` before batch `number`. Those that `are_new` are sent there."""
        self._first = self._settled = number
        if len(state["streams"]) == self._count:
            self._streams, self.drew = [dict(each) for each in state["streams"]], state["drew"]
            self._unsent = set(range(self._count) if are_new else state["unsent"])
            self._expected = dict(state["ahead"])
        elif state["drew"]:
            self.doubt = f"it had {len(state['streams'])} workers, which augmented the data at random"

    def task(self, number: int, index: Any) -> Any:
        if number < self._first:
            return index
        self._first_sent = min(self._first_sent, number)
        is_first = number < self._first_sent + self._count
        worker = number % self._count
        streams = dict(self._streams[worker]) if worker in self._unsent else {}
        self._unsent.discard(worker)
        return _Task(index, self._token, number, streams, (self._tools, self._last) if is_first else None)

    def receive(self, number: int, report: _Report) -> None:
        self._reports[number] = report
        self.has_late_generator = self.has_late_generator or report.has_late_generator
        if (expected := self._expected.pop(number, 0)) and report.fingerprint not in (0, expected):
            self.doubt = "its workers keep something from batch to batch that could not be found"

    def settle(self, taken: int) -> None:
        """The batches before `taken` are trained on."""
        for number in range(self._settled, taken):
            if report := self._reports.pop(number, None):
                self._streams[report.worker].update(report.streams)
                self.drew = self.drew or report.drew
        self._settled = max(self._settled, taken)

    def state(self, taken: int, sent: int) -> WorkersState:
        self.settle(taken)
        ahead = {number: _read_slot(self._token, number) for number in range(taken, sent)}
        ahead = {number: fingerprint for number, fingerprint in ahead.items() if fingerprint}
        streams = [dict(each) for each in self._streams]
        return {"streams": streams, "unsent": sorted(self._unsent), "drew": self.drew, "ahead": ahead}


@functools.cache
def shared_slots() -> Any:
    return multiprocessing.RawArray("Q", 2 * _SLOTS)


def _seal(token: int, number: int, fingerprint: int) -> int:
    """Ties a fingerprint to its batch, and shows a slot that is half written."""
    return (token << 40 | number) ^ fingerprint


def _read_slot(token: int, number: int) -> int:
    at = 2 * (number % _SLOTS)
    fingerprint, seal = shared_slots()[at : at + 2]
    return int(fingerprint) if seal == _seal(token, number, fingerprint) else 0


class _Task(NamedTuple):
    keys: Any  # what the sampler gave
    token: int
    number: int
    streams: _States
    opening: tuple[DataTools, bool] | None  # in a worker's first task of a pass

    def __reduce__(self) -> Any:
        return _arrive_in_worker, tuple(self)


class _Loaded(NamedTuple):
    batch: Any
    token: int
    number: int
    report: _Report

    def __reduce__(self) -> Any:
        return _arrive_in_trainer, tuple(self)


def _arrive_in_trainer(batch: Any, token: int, number: int, report: _Report) -> Any:
    if listener := _listeners.get(token):
        listener.receive(number, report)
    return batch


def _arrive_in_worker(*fields: Any) -> _Task:
    _teach_fetcher()
    return _Task(*fields)


@functools.cache
def _teach_fetcher() -> None:
    """In a worker only, whose one job is to fetch."""
    original, worker = fetch._MapDatasetFetcher.fetch, None

    def fetch_task(fetcher: Any, task: Any) -> Any:
        nonlocal worker
        if type(task) is _Task and task.opening:
            worker = Worker(fetcher, *task.opening)
        if type(task) is not _Task or worker is None:
            return original(fetcher, task.keys if type(task) is _Task else task)
        return worker.load(task, functools.partial(original, fetcher))

    fetch._MapDatasetFetcher.fetch = fetch_task


class Worker:
    """The one in this process."""

    slots: Any = None  # `shared_slots()` of the training process, unless the worker is older than the run

    def __init__(self, fetcher: Any, tools: DataTools, lasts: bool) -> None:
        self._id = torch.utils.data.get_worker_info().id
        self._tools, self._lasts, self._sources = tools, lasts, [fetcher.dataset, fetcher.collate_fn]
        self._generators = self._generators_on_host()
        self._streams = {name: found for name, each in self._generators.items() if (found := stateful(each))}
        self._marks: dict[str, Any] = {}  # of the streams that nothing has drawn from
        self._loaded = self._fingerprint_ns = 0

    def load(self, task: _Task, load: Callable[[Any], Any]) -> _Loaded:
        is_first = task.opening is not None
        if is_first:
            self._set_streams(task.streams)
        start = monotonic_ns()
        batch = load(task.keys)
        fingerprint = self._fingerprint(batch, monotonic_ns() - start)
        if fingerprint and self.slots is not None:
            at = 2 * (task.number % _SLOTS)
            self.slots[at : at + 2] = fingerprint, _seal(task.token, task.number, fingerprint)
        # A stream that has been drawn from once is reported from then on, which is quicker than comparing it.
        self._marks = {name: mark for name, mark in self._marks.items() if self._mark(name) == mark}
        drawn = self._streams.keys() - self._marks.keys()
        states = {name: self._state(name) for name in (self._streams if is_first and self._lasts else drawn)}
        late = self._generators_on_host().keys() - self._streams.keys() if is_first else ()
        report = _Report(self._id, states, bool(drawn), fingerprint, bool(late))
        return _Loaded(batch, task.token, task.number, report)

    def _generators_on_host(self) -> dict[str, Any]:
        """A forked worker may not touch a device."""
        found = self._tools.generators_in(self._sources)
        return {name: each for name, each in found.items() if name not in ON_DEVICES}

    def _set_streams(self, states: _States) -> None:
        for name in states.keys() & self._streams.keys():
            is_torchs = isinstance(self._generators[name], torch.Generator)
            self._streams[name].set(torch.tensor(states[name]) if is_torchs else states[name])
        self._marks = {name: self._mark(name) for name in self._streams}

    def _mark(self, name: str) -> Any:
        mark = self._streams[name].mark
        return mark() if mark else None

    def _state(self, name: str) -> Any:
        state = self._streams[name].get()
        return state.numpy() if torch.is_tensor(state) else state  # a tensor would travel by a shared file

    def _fingerprint(self, batch: Any, load_ns: int) -> int:
        self._loaded += 1
        if self._loaded > _TRIAL_BATCHES and load_ns < _AFFORDABLE * self._fingerprint_ns:
            return 0
        start = monotonic_ns()
        fingerprint = self._tools.fingerprint(batch)
        self._fingerprint_ns = monotonic_ns() - start
        return int(fingerprint, 16) if fingerprint else 0
