"""Workers that outlast a signal to the process group.

torchrun and a terminal both send one, which would kill the workers in the middle of the last step or of a
validation. So workers start with those signals blocked, and obey only their owner.
"""

import contextlib
import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from multiprocessing import forkserver, resource_tracker
from typing import Any

from stepkeeper.coordinator import DEFAULT_SIGNALS

from ._workers import Worker, shared_slots

_plain_connect = forkserver.connect_to_new_process


@contextlib.contextmanager
def deaf_children(context: Any) -> Iterator[None]:
    """The processes that this block starts through `context` begin with the signals blocked."""
    method = context.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    if method != "fork":
        resource_tracker.ensure_running()  # now, since starting it unblocks the signals
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, DEFAULT_SIGNALS)
    try:
        if method == "forkserver":
            forkserver.connect_to_new_process = _own_fork_server(os.getpid()).connect_to_new_process
        yield
    finally:
        forkserver.connect_to_new_process = _plain_connect
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@functools.cache
def _own_fork_server(owner: int) -> Any:
    """Workers end with their server, so it must be deaf too. The program's own children must not be."""
    server = forkserver.ForkServer()
    server.set_forkserver_preload([*forkserver._forkserver._preload_modules, __name__])  # type: ignore[attr-defined]
    return server


class ObeyOwner:
    """A `worker_init_fn`. Ignoring SIGTERM outright would hang the owner, which ends workers with it."""

    def __init__(self, owner: int, then: Callable[[int], object] | None) -> None:
        self._owner, self._then, self._slots = owner, then, shared_slots()

    def __call__(self, worker_id: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, DEFAULT_SIGNALS)
        for watch in (self._listen, self._end_with_owner):
            threading.Thread(target=watch, name="stepkeeper-worker-signals", daemon=True).start()
        Worker.slots = self._slots
        if self._then:
            self._then(worker_id)

    def _listen(self) -> None:
        while True:
            received = signal.sigwaitinfo(DEFAULT_SIGNALS)
            if received.si_pid == self._owner and received.si_signo == signal.SIGTERM:
                os._exit(0)

    def _end_with_owner(self) -> None:
        """torch watches only a worker's parent, and a fork server stays for as long as its children do."""
        if owner := multiprocessing.parent_process():
            owner.join()
            os._exit(0)
