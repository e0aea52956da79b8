"""What DataLoader and torchdata's loader draw from the random streams, and when."""

import functools
import gc
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from stepkeeper._frameworks._adapter import Rewinder


def loader_classes() -> list[Any]:
    """DataLoader, and the subclasses of it that are loaded by now."""
    kinds = [torch.utils.data.DataLoader]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return kinds


def loader_generators() -> dict[str, Any]:
    """The `generator` of each DataLoader that exists, by a name that a restart will give it too.

    A run is never shown a validation loader, or one inside `enumerate`, though it may draw from the very
    generator that shuffles the training data.
    """
    found = _generators_by_name()
    if any(len(generators) > 1 for generators in found.values()):
        gc.collect()  # perhaps only leftovers of an earlier run in this process
        found = _generators_by_name()
    return {name: generators[0] for name, generators in found.items() if len(generators) == 1}


def _generators_by_name() -> dict[str, list[Any]]:
    users: dict[int, tuple[Any, set[str]]] = {}
    kinds = loader_classes()
    for loader in gc.get_referrers(*kinds):
        if type(loader) in kinds and (generator := vars(loader).get("generator")) is not None:
            size = operator.length_hint(loader.dataset)
            label = f"{type(loader.dataset).__name__}({size}, {loader.batch_size})"
            users.setdefault(id(generator), (generator, set()))[1].add(label)
    found = defaultdict(list)
    for generator, labels in users.values():
        found[" ".join(sorted(labels))].append(generator)
    return found


def starting_draws_nothing(get_iterator: Callable[[Any], Any], rewound: Rewinder) -> Callable[[Any], Any]:
    """Wrap a DataLoader's `_get_iterator`, which draws a seed in two cases that only a new process meets.

    Persistent workers are seeded once, when they start, and an unbroken run has them running already.
    torchdata's loader takes up a loaded state only at its next `iter`, and then draws the seed of that pass
    a second time. Under a trainer that owns the loop, that is after the streams have been restored.
    """

    @functools.wraps(get_iterator)
    def start(loader: Any) -> Any:
        if loader.persistent_workers and not hasattr(loader, "next_iter_state"):
            with rewound(loader):
                iterator = get_iterator(loader)
            iterator._reset(loader)  # as every later pass begins
            return iterator
        is_resuming = getattr(loader, "next_iter_state", None) is not None
        with torch.random.fork_rng(devices=[], enabled=is_resuming):
            return get_iterator(loader)

    return start


def finish_lazy_load(loader: Any) -> bool:
    if not hasattr(loader, "next_iter_state"):
        return False
    loader.state_dict()
    loader._initial_iter_for_state_dict = False  # so that its next `iter` begins a new pass
    return True
