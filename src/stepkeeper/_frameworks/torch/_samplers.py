"""`DistributedSampler`: dealing out the rest of an epoch's order to another number of ranks."""

import copy
import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from stepkeeper._frameworks._adapter import SplitState

_plain_iter = DistributedSampler.__iter__
# For each sampler that is to give only a rest, the copy that does. Its own length and rank stay as they are.
_stand_ins: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def split_of(loader: Any) -> SamplerSplit | None:
    if not issubclass(type(loader), DataLoader):
        return None
    sampler, batch_size = loader._index_sampler, 1
    if _iterates_as(sampler, BatchSampler):
        sampler, batch_size = sampler.sampler, sampler.batch_size
    return SamplerSplit(sampler, batch_size) if _iterates_as(sampler, DistributedSampler) else None


def _iterates_as(sampler: Any, kind: type) -> bool:
    """torchdata's subclasses only count what they give. Another may give anything."""
    source = getattr(getattr(type(sampler), "__iter__", None), "__module__", "")
    return isinstance(sampler, kind) and source.startswith(("torch.", "torchdata.", __name__))


def _iterate(sampler: Any) -> Iterator[Any]:
    indices: Iterator[Any] = _plain_iter(_stand_ins.get(sampler, sampler))
    return indices


class SamplerSplit:
    """A `Split`."""

    def __init__(self, sampler: Any, batch_size: int) -> None:
        self._sampler, self._batch_size = sampler, batch_size

    def state(self) -> SplitState:
        sampler = self._sampler
        settings = {"shuffle": bool(sampler.shuffle), "seed": int(sampler.seed), "epoch": int(sampler.epoch)}
        order = {"size": len(sampler.dataset), **settings}
        replicas = sampler.num_replicas
        return SplitState(order=order, replicas=replicas, batch_size=self._batch_size, short=0, start=0)

    def go_on_from(self, state: SplitState) -> bool:
        sampler, settings = self._sampler, dict(state["order"])
        if (size := settings.pop("size")) != len(sampler.dataset):
            return False
        start, replicas = min(state["start"], size), sampler.num_replicas
        count = (size - start) // replicas if sampler.drop_last else -(-(size - start) // replicas)
        # A sampler pads the order to `total_size`, and takes every so many from its `rank` on.
        rest = copy.copy(sampler)
        vars(rest).update(
            settings, rank=start + sampler.rank, num_samples=count, total_size=start + count * replicas
        )
        _stand_ins[sampler], DistributedSampler.__iter__ = rest, _iterate
        return True

    def end(self) -> None:
        _stand_ins.pop(self._sampler, None)
        if not _stand_ins:
            DistributedSampler.__iter__ = _plain_iter
