"""`DistributedSampler`: dealing out the rest of an epoch's order to another number of ranks."""

import copy
import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler

from stepkeeper._frameworks._loading import SplitState

from ._indexed import is_data_loader

_plain_iter = DistributedSampler.__iter__
# For each sampler that is to give only a rest, the copy that does. Its own length and rank stay as they are.
_stand_ins: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def split_of(loader: Any) -> SamplerSplit | None:
    if not is_data_loader(loader):
        return None
    sampler, batches = loader._index_sampler, None
    if _iterates_as(sampler, BatchSampler):
        sampler, batches = sampler.sampler, sampler
    return SamplerSplit(sampler, batches) if _iterates_as(sampler, DistributedSampler) else None


def _iterates_as(sampler: Any, kind: type) -> bool:
    """torchdata's subclasses only count what they give. Another may give anything."""
    source = getattr(getattr(type(sampler), "__iter__", None), "__module__", "")
    return isinstance(sampler, kind) and source.startswith(("torch.", "torchdata.", __name__))


def _iterate(sampler: Any) -> Iterator[Any]:
    indices: Iterator[Any] = _plain_iter(_stand_ins.get(sampler, sampler))
    return indices


class SamplerSplit:
    """A `Split`."""

    def __init__(self, sampler: Any, batches: Any) -> None:
        """`batches` is the batch sampler around it, or None."""
        self._sampler = sampler
        self._batch_size: int = getattr(batches, "batch_size", 1)
        self._drops_short_batch: bool = getattr(batches, "drop_last", False)

    def state(self) -> SplitState:
        sampler = self._sampler
        return SplitState(
            size=len(sampler.dataset),
            order={"shuffle": bool(sampler.shuffle), "seed": int(sampler.seed), "epoch": int(sampler.epoch)},
            replicas=int(sampler.num_replicas),
            batch_size=self._batch_size,
            short=0,
            start=0,
        )

    def batches_before(self, start: int) -> int:
        whole, rest = (
            _divide(self._share(at), self._batch_size, self._drops_short_batch) for at in (0, start)
        )
        return whole - rest

    def go_on_from(self, state: SplitState) -> None:
        sampler, start = self._sampler, state["start"]
        rest = copy.copy(sampler)
        vars(rest).update(state["order"])
        # A sampler pads the order to `total_size`, and takes every so many from its `rank` on.
        rest.rank, rest.num_samples = start + sampler.rank, self._share(start)
        rest.total_size = start + rest.num_samples * sampler.num_replicas
        _stand_ins[sampler], DistributedSampler.__iter__ = rest, _iterate

    def end(self) -> None:
        _stand_ins.pop(self._sampler, None)
        if not _stand_ins:
            DistributedSampler.__iter__ = _plain_iter

    def _share(self, start: int) -> int:
        """How many examples each rank gets, of those from `start` on."""
        sampler = self._sampler
        return _divide(len(sampler.dataset) - start, sampler.num_replicas, sampler.drop_last)


def _divide(count: int, size: int, drops_last: bool) -> int:
    return count // size if drops_last else -(-count // size)
