"""Keeping DataLoader workers alive through a signal that is sent to the whole process group.

torchrun and a terminal both signal the group, which would kill the workers in the middle of the last step
or of a validation. While a run is open, workers start with those signals blocked, and obey only their owner.
torch has no hook around the start of workers, so its loader classes are wrapped for that time.
"""

import functools
import multiprocessing
import os
import signal
import threading
import weakref
from collections.abc import Callable
from typing import Any

from stepkeeper._frameworks._adapter import Rewinder
from stepkeeper._frameworks.torch._loaders import loader_classes, starting_draws_nothing
from stepkeeper.coordinator import DEFAULT_SIGNALS

_originals: dict[type, Callable[..., Any]] = {}
_started: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()  # iterator: loader


def shield_workers(rewound: Rewinder) -> None:
    """Wrap the loader classes that are loaded by now. Calling it again wraps only new ones."""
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
    while _originals:
        kind, original = _originals.popitem()
        kind._get_iterator = original  # type: ignore[attr-defined]


def _shielded(get_iterator: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(get_iterator)
    def start_workers(loader: Any) -> Any:
        own_init = loader.worker_init_fn
        if not loader.num_workers or isinstance(own_init, _ObeyOwner) or not hasattr(signal, "sigwaitinfo"):
            return get_iterator(loader)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, DEFAULT_SIGNALS)
        try:
            _start_helpers(loader.multiprocessing_context or multiprocessing, mask)
            loader.worker_init_fn = _ObeyOwner(os.getpid(), own_init)
            iterator = get_iterator(loader)
            _started[iterator] = weakref.ref(loader)
            return iterator
        finally:
            loader.worker_init_fn = own_init
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    return start_workers


def _start_helpers(context: Any, mask: Any) -> None:
    """Start multiprocessing's own helper processes now, since starting them later would upset the mask."""
    method = context.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    if method == "fork":
        return
    from multiprocessing import forkserver, resource_tracker

    resource_tracker.ensure_running()
    if method == "forkserver":
        # It starts with the user's own mask, or every later child of that server would be deaf to signals.
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        forkserver.ensure_running()
    signal.pthread_sigmask(signal.SIG_BLOCK, DEFAULT_SIGNALS)


class _ObeyOwner:
    """A `worker_init_fn`. Ignoring SIGTERM outright would hang the owner, which ends workers with it."""

    def __init__(self, owner: int, then: Callable[[int], object] | None) -> None:
        self._owner, self._then = owner, then

    def __call__(self, worker_id: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, DEFAULT_SIGNALS)
        threading.Thread(target=self._listen, name="stepkeeper-worker-signals", daemon=True).start()
        if self._then:
            self._then(worker_id)

    def _listen(self) -> None:
        while True:
            received = signal.sigwaitinfo(DEFAULT_SIGNALS)
            if received.si_pid == self._owner and received.si_signo == signal.SIGTERM:
                os._exit(0)
