"""Whether the workers of torchdata's loader draw from the global streams while they read an iterable dataset.

A resume gives them the dataset's own state, but seeds those streams anew.
"""

import multiprocessing
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils import fetch

from stepkeeper._frameworks._registry import adapters, stateful

from ._device_random import ON_DEVICES

_WATCHED_FETCHES = 16

# For each loader, a flag in memory that its workers share.
_has_drawn: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def watching_init(loader: Any) -> Callable[[int], object] | None:
    """The loader's `worker_init_fn`, with a watch added if it is such a loader."""
    own_init: Callable[[int], object] | None = loader.worker_init_fn
    if not (hasattr(loader, "state_dict") and isinstance(loader.dataset, IterableDataset)):
        return own_init
    if loader not in _has_drawn:
        _has_drawn[loader] = multiprocessing.RawValue("b", 0)
    return _Watch(_has_drawn[loader], own_init)


def flaw_of_workers(value: Any) -> str | None:
    if isinstance(value, DataLoader) and value in _has_drawn and _has_drawn[value].value:
        advice = "Draw from a generator that the dataset's state_dict saves"
        return f"its workers draw from a global random stream, which a resume seeds anew. {advice}"
    return None


class _Watch:
    """A `worker_init_fn`."""

    def __init__(self, has_drawn: Any, then: Callable[[int], object] | None) -> None:
        self._has_drawn, self._then = has_drawn, then

    def __call__(self, worker_id: int) -> None:
        plain_fetch, fetched = fetch._IterableDatasetFetcher.fetch, 0

        def watched_fetch(fetcher: Any, keys: Any) -> Any:
            nonlocal fetched
            fetched += 1
            # The first may draw a seed or an order, which the dataset's own state then has.
            if not 1 < fetched <= _WATCHED_FETCHES:
                return plain_fetch(fetcher, keys)
            before = _marks()
            batch = plain_fetch(fetcher, keys)
            if _marks() != before:
                self._has_drawn.value = 1
            return batch

        fetch._IterableDatasetFetcher.fetch = watched_fetch
        if self._then:
            self._then(worker_id)


def _marks() -> list[Any]:
    """Of the streams on the host, since a forked worker may not touch a device."""
    generators = {name: each for adapter in adapters() for name, each in adapter.global_generators().items()}
    streams = [stateful(each) for name, each in generators.items() if name not in ON_DEVICES]
    return [each.mark() for each in streams if each and each.mark]
