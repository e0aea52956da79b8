"""A pass over a map-style DataLoader: going to a batch by the sampler alone, with nothing loaded.

Every iterator of a DataLoader asks `_next_index` what to load next, so that is wrapped while a run is open.
So is `__next__`, for a spy.
"""

import collections
import contextlib
import itertools
import operator
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Subset, TensorDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from stepkeeper._frameworks._loading import DataTools, LoadEvent

from ._workers import WorkersState, WorkerStreams

_plain_next_index, _plain_next = _BaseDataLoaderIter._next_index, _BaseDataLoaderIter.__next__
_waiting: weakref.WeakSet[DataLoaderPass] = weakref.WeakSet()  # for their loaders to be opened


class _Activity:
    """Of all loaders in the process."""

    spy: Callable[[LoadEvent], None] | None = None
    is_warming_up = False


class IndexedState(TypedDict):
    batch_size: int | None  # None if the batch sampler is not torch's own
    examples: int  # that are trained on
    last: tuple[int, str | None] | None  # the size of the last batch, and a fingerprint of its indices
    data: tuple[str | None, ...]  # fingerprints of the dataset at the pass's start and now
    workers: WorkersState | None


class _Batch(NamedTuple):
    number: int
    keys: Any
    examples: int  # up to its end


def install() -> None:
    _BaseDataLoaderIter._next_index, _BaseDataLoaderIter.__next__ = _next_index, _next_batch


def uninstall() -> None:
    _BaseDataLoaderIter._next_index, _BaseDataLoaderIter.__next__ = _plain_next_index, _plain_next


@contextlib.contextmanager
def warming_up() -> Iterator[None]:
    """What persistent workers are asked for in this block is thrown away."""
    _Activity.is_warming_up = True
    try:
        yield
    finally:
        _Activity.is_warming_up = False


def spy_on_loads(spy: Callable[[LoadEvent], None] | None) -> None:
    _Activity.spy = spy


def is_data_loader(value: Any) -> bool:
    """A subclass that only wraps another loader may never have called torch's `__init__`."""
    return issubclass(type(value), DataLoader) and {"batch_sampler", "prefetch_factor"} <= vars(value).keys()


def indexed_pass(
    loader: Any, tools: DataTools, taken: Callable[[], int], look_ahead: int
) -> DataLoaderPass | None:
    if not is_data_loader(loader) or isinstance(loader.dataset, IterableDataset):
        return None
    # A subclass may make other batches of those that it loads.
    if not type(loader).__iter__.__module__.startswith(("torch.", "torchdata.")):
        return None
    return DataLoaderPass(loader, tools, taken, look_ahead)


def _next_batch(iterator: Any) -> Any:
    if (spy := _Activity.spy) is None or not _is_indexed(iterator):
        return _plain_next(iterator)
    spy(LoadEvent.BEFORE)
    try:
        return _plain_next(iterator)
    finally:
        spy(LoadEvent.AFTER)


def _next_index(iterator: Any) -> Any:
    if getattr(iterator, "stepkeeper_sampler", None) is not iterator._sampler_iter:
        _begin_pass(iterator)
    followed = iterator.stepkeeper_pass and iterator.stepkeeper_pass()
    return followed.next_task(iterator) if followed else _plain_next_index(iterator)


def _is_indexed(iterator: Any) -> bool:
    return not isinstance(iterator._dataset, IterableDataset)


def _begin_pass(iterator: Any) -> None:
    iterator.stepkeeper_pass = None
    found = next((each for each in _waiting if each.sampler is iterator._index_sampler), None)
    if _Activity.is_warming_up:
        if found and found.workers and found.workers.knows_every_worker:
            raise StopIteration
        return
    if _Activity.spy and _is_indexed(iterator):
        _Activity.spy(LoadEvent.START)
    # The workers of a followed pass draw unseen in any other.
    iterator.stepkeeper_has_strayed = getattr(iterator, "stepkeeper_has_strayed", False) or not found
    iterator.stepkeeper_sampler = iterator._sampler_iter
    if found:
        _waiting.discard(found)
        iterator.stepkeeper_pass = weakref.ref(found)
        found.attach(iterator)


class DataLoaderPass:
    """An `IndexedPass`."""

    def __init__(self, loader: Any, tools: DataTools, taken: Callable[[], int], look_ahead: int) -> None:
        self.sampler = sampler = loader._index_sampler
        self._batch_size = sampler.batch_size if type(sampler) is BatchSampler else None
        self._tools, self._taken = tools, taken
        self._ahead = look_ahead + loader.num_workers * (loader.prefetch_factor or 0)
        self._persists = loader.persistent_workers
        self.workers = None
        if loader.num_workers:
            # torchdata's workers are seeded anew on a resume, so nothing of theirs comes back by itself.
            lasts = self._persists or hasattr(loader, "state_dict")
            self.workers = WorkerStreams(loader.num_workers, lasts, tools)
        kinds = type(sampler), type(getattr(sampler, "sampler", sampler))
        self.may_draw_lazily = not all(kind.__module__.startswith("torch.") for kind in kinds)
        self._dataset, self._data = loader.dataset, tools.fingerprint(_sample_of(loader.dataset))
        self._recent: collections.deque[_Batch] = collections.deque()  # from the last that is trained on
        self._keys: Iterator[Any] = iter(())
        self._iterator: Callable[[], Any] = lambda: None
        self._number = self._examples = self.skipped = 0
        self._resumed: IndexedState | None = None
        self._resumed_at = self._reloaded = 0
        self._draws: Mapping[int, Callable[[], None]] = {}
        self._doubt: str | None = None
        _waiting.add(self)

    @property
    def doubt(self) -> str | None:
        return self._doubt or (self.workers.doubt if self.workers else None)

    @property
    def must_reload(self) -> bool:
        return self.workers is not None and self.workers.has_late_generator and not self._persists

    @property
    def flaws(self) -> list[str]:
        if not (self.workers and self._persists):
            return []
        flaws = []
        if self.workers.has_late_generator:
            flaws.append("its persistent workers make a generator late. Make it in worker_init_fn")
        if self.workers.drew and getattr(self._iterator(), "stepkeeper_has_strayed", False):
            flaws.append("its persistent workers also load outside run.batches. Use another loader there")
        return flaws

    def follow(self, earlier: IndexedState, is_same_process: bool) -> None:
        if self.workers and self._persists and earlier["workers"]:
            self.workers.go_on_from(earlier["workers"] | {"ahead": {}}, 0, are_new=not is_same_process)

    def resume(
        self, state: IndexedState, taken: int, reloaded: int | None, draws: Mapping[int, Callable[[], None]]
    ) -> int:
        workers = state["workers"]
        if state["batch_size"] and self._batch_size and state["batch_size"] != self._batch_size:
            taken, draws, workers = -(-state["examples"] // self._batch_size), {}, None
        if reloaded is None:
            return taken
        if workers and self.workers:
            self.workers.go_on_from(workers, taken, are_new=True)
        elif workers and workers["drew"]:
            self._doubt = "it had workers, which augmented the data at random"
        if self._data not in state["data"]:
            self._doubt = "its dataset holds other examples, or holds them in another order"
        self._resumed, self._resumed_at = state, taken
        self._reloaded, self._draws = min(reloaded, taken), draws
        return taken

    def note_opened(self, batches: Iterator[Any]) -> None:
        """With no workers nothing is asked for until the first fetch, by when the streams have moved on."""
        if self in _waiting and isinstance(batches, _BaseDataLoaderIter):
            _begin_pass(batches)

    def attach(self, iterator: Any) -> None:
        self._iterator, self._keys = weakref.ref(iterator), iterator._sampler_iter
        # torchdata's loader may have gone ahead, before the pass began or by its own state.
        self._number = getattr(iterator, "_sampler_iter_yielded", 0)
        if self._resumed and self._resumed_at and not self._number:
            self._skip(self._resumed)
            self._number = self.skipped = self._resumed_at - self._reloaded
            for _ in range(self.skipped % iterator._num_workers if self.workers else 0):
                next(iterator._worker_queue_idx_cycle)  # each batch goes to the worker that it went to

    def next_task(self, iterator: Any) -> Any:
        number = self._number
        if self._draws and number >= self._resumed_at:
            self._set_streams_for(number)
        keys = next(self._keys)
        self._number = number + 1
        if number >= self._resumed_at:
            self._examples += len(keys) if self._batch_size else 1
            self._recent.append(_Batch(number, keys, self._examples))
        if not number % 16:
            self._settle(self._taken())
        return self.workers.task(number, keys) if self.workers else keys

    def state(self, taken: int) -> IndexedState:
        self._settle(taken)
        examples, last = 0, None
        if self._recent and (batch := self._recent[0]).number == taken - 1:
            examples, last = batch.examples, self._fingerprint(batch.keys)
        workers = self.workers.state(taken, self._number) if self.workers else None
        return {
            "batch_size": self._batch_size,
            "examples": examples,
            "last": last,
            "data": (self._data, self._tools.fingerprint(_sample_of(self._dataset))),
            "workers": workers,
        }

    def end(self) -> None:
        """Persistent workers load what they were asked for even if the pass is cut short, and draw for it."""
        _waiting.discard(self)
        iterator = self._iterator()
        follower = iterator.stepkeeper_pass if iterator is not None else None
        if self.workers and self._persists and follower and follower() is self and not iterator._shutdown:
            while iterator._tasks_outstanding:
                iterator._get_data()
                iterator._tasks_outstanding -= 1
            self.workers.settle(self._number)

    def _settle(self, taken: int) -> None:
        while self._recent and self._recent[0].number < taken - 1:
            self._recent.popleft()
        if self.workers:
            self.workers.settle(taken)

    def _fingerprint(self, keys: Any) -> tuple[int, str | None]:
        return len(keys) if self._batch_size else 1, self._tools.fingerprint(keys)

    def _set_streams_for(self, number: int) -> None:
        """As they were when the sampler gave batch `number`, if that was before the checkpoint."""
        fetch = number - self._ahead
        if 0 < fetch < self._resumed_at and (set_streams := self._draws.get(fetch)):
            set_streams()

    def _skip(self, saved: IndexedState) -> None:
        """Take the finished batches from the sampler. A wrapper gets the last again, to be past them."""
        taken = self._resumed_at
        is_lazy = self._draws and self.may_draw_lazily
        if self._batch_size and saved["batch_size"] and saved["last"] and not is_lazy:
            last, self._examples = self._skip_examples(saved, saved["last"][0]), saved["examples"]
        else:
            last = self._skip_batches(taken)
        if saved["last"] and self._fingerprint(last) != tuple(saved["last"]):
            self._doubt = "its sampler gives the examples in another order"
        self._recent.append(_Batch(taken - 1, last, self._examples))
        self._keys = itertools.chain([last] * self._reloaded, self._keys)

    def _skip_examples(self, saved: IndexedState, last_size: int) -> list[Any]:
        examples, count = iter(self.sampler.sampler), saved["examples"]
        last = list(itertools.islice(examples, count - last_size, count))
        if len(last) < last_size:
            raise _too_short(f"{count} examples")
        if last_size < (saved["batch_size"] or 0) and self._batch_size == saved["batch_size"]:
            examples = iter(list(examples))  # a short batch had come to the sampler's end, where it may draw
        self._keys = iter(BatchSampler(examples, self.sampler.batch_size, self.sampler.drop_last))
        return last

    def _skip_batches(self, count: int) -> Any:
        for number in range(count):
            self._set_streams_for(number)
            keys: Any = next(self._keys, self)
            if keys is self:
                raise _too_short(f"{count} batches")
            self._examples += len(keys) if self._batch_size else 1
        return keys


def _too_short(place: str) -> RuntimeError:
    advice = "resume with the same data"
    return RuntimeError(f"the checkpoint is {place} into this epoch, but the loader has fewer: {advice}")


def _sample_of(dataset: Any) -> Any:
    """A few examples of a dataset in memory. Asking any other might load or draw, so its files stand in."""
    if type(dataset) is Subset:
        return [_sample_of(dataset.indices), _sample_of(dataset.dataset)]
    if type(dataset) is TensorDataset:
        return [_sample_of(each) for each in dataset.tensors]
    if type(dataset) in (list, tuple, range, torch.Tensor, np.ndarray):
        return [len(dataset), *(dataset[at] for at in range(0, len(dataset), len(dataset) // 4 + 1))]
    size = operator.length_hint(dataset)
    lists = [each for each in getattr(dataset, "__dict__", {}).values() if type(each) is list]
    return [name for each in lists if len(each) == size for name in _file_names_in(each)] or None


def _file_names_in(items: list[Any]) -> list[str]:
    """A few, also from pairs of a file and a label. Their folder may be another on the next machine."""
    firsts = [each[0] if type(each) is tuple and each else each for each in _sample_of(items)[1:]]
    return [os.path.basename(each) for each in firsts if isinstance(each, str | PurePath)]
