"""DataLoader and torchdata's loader: what they draw from the random streams, and their workers.

torch has no hook around the start of workers, so its loader classes are wrapped while a run is open.
"""

import contextlib
import functools
import gc
import multiprocessing
import operator
import os
import signal
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from stepkeeper._frameworks._adapter import Rewinder

from . import _indexed
from ._stream_workers import watching_init
from ._worker_signals import ObeyOwner, deaf_children

_originals: dict[type, Callable[..., Any]] = {}
_started: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()  # iterator: loader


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
            with rewound(loader), _indexed.warming_up():
                iterator = get_iterator(loader)
            iterator._reset(loader)  # as every later pass begins
            return iterator
        if getattr(loader, "next_iter_state", None) is None:
            return get_iterator(loader)
        with torch.random.fork_rng(devices=[]), _left_as_it_was(loader.generator):
            return get_iterator(loader)

    return start


@contextlib.contextmanager
def _left_as_it_was(generator: Any) -> Iterator[None]:
    state = None if generator is None else generator.get_state()
    yield
    if state is not None:
        generator.set_state(state)


def finish_lazy_load(loader: Any) -> bool:
    if not hasattr(loader, "next_iter_state"):
        return False
    loader.state_dict()
    loader._initial_iter_for_state_dict = False  # so that its next `iter` begins a new pass
    return True


def drop_loaded_state(loader: Any, is_first_pass: bool) -> None:
    if "next_iter_state" in getattr(loader, "__dict__", ()):
        loader.next_iter_state = None
        if not is_first_pass:  # which took the iterator that a `state_dict()` above the run had made
            loader.load_state_dict({})


def shield_workers(rewound: Rewinder) -> None:
    """Wrap the loader classes that are loaded by now. Calling it again wraps only new ones."""
    _indexed.install()
    for kind in loader_classes():
        if "_get_iterator" in vars(kind) and kind not in _originals:
            _originals[kind] = kind._get_iterator
            kind._get_iterator = _shielded(starting_draws_nothing(kind._get_iterator, rewound))


def unshield_workers(end_workers: bool) -> None:
    """An error's traceback would keep workers alive for long, so a run that ends on one ends them too."""
    for iterator, reference in list(_started.items()) if end_workers else ():
        iterator._shutdown_workers()
        if (loader := reference()) is not None and loader._iterator is iterator:
            loader._iterator = None  # so that it starts new ones if it is used again
    _started.clear()
    _indexed.uninstall()
    while _originals:
        kind, original = _originals.popitem()
        kind._get_iterator = original  # type: ignore[attr-defined]


def _shielded(get_iterator: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(get_iterator)
    def start_workers(loader: Any) -> Any:
        own_init = loader.worker_init_fn
        if not loader.num_workers or isinstance(own_init, ObeyOwner) or not hasattr(signal, "sigwaitinfo"):
            return get_iterator(loader)
        try:
            loader.worker_init_fn = ObeyOwner(os.getpid(), watching_init(loader))
            with deaf_children(loader.multiprocessing_context or multiprocessing):
                iterator = get_iterator(loader)
            _started[iterator] = weakref.ref(loader)
            return iterator
        finally:
            loader.worker_init_fn = own_init

    return start_workers
