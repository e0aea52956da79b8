"""Named events, by which one part hears from another without either assigning into the other."""

import functools
import os
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any


class Hook[**P]:
    """Calling it calls the methods that have subscribed, on the caller's thread and with no lock.

    It does not keep their objects alive, so parts that hear from one another form no cycle.
    """

    def __init__(self) -> None:
        self._subscribers: dict[object, tuple[weakref.ref[Any], Callable[..., object]]] = {}

    def subscribe(self, method: Callable[P, object]) -> None:
        assert isinstance(method, MethodType), "only a bound method can be held weakly"
        key = object()
        # Not a lambda: a KeyboardInterrupt that lands in a weak reference's callback is swallowed.
        owner = weakref.ref(method.__self__, functools.partial(self._subscribers.pop, key))
        self._subscribers[key] = owner, method.__func__

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> None:
        for reference, function in self._subscribers.copy().values():
            if (owner := reference()) is not None:
                function(owner, *args, **kwargs)


in_forked_child: Hook[[]] = Hook()
os.register_at_fork(after_in_child=in_forked_child)
