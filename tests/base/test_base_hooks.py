import gc
import weakref

import pytest

from stepkeeper._base import Hook


class Listener:
    def __init__(self, name, heard):
        self.name, self.heard = name, heard

    def hear(self, word):
        self.heard.append((self.name, word))


def test_subscribers_hear_in_the_order_in_which_they_came():
    hook, heard = Hook(), []
    listeners = [Listener(name, heard) for name in "abc"]
    for listener in listeners:
        hook.subscribe(listener.hear)
    hook("saved")
    assert heard == [("a", "saved"), ("b", "saved"), ("c", "saved")]


def test_a_hook_keeps_no_subscriber_alive():
    hook, heard = Hook(), []
    listener = Listener("a", heard)
    listener.hook = hook
    hook.subscribe(listener.hear)
    reference = weakref.ref(listener)
    gc.disable()
    try:
        del listener
        assert reference() is None
    finally:
        gc.enable()
    hook("saved")
    assert heard == []


def test_a_function_that_would_be_dropped_at_once_is_refused():
    with pytest.raises(AssertionError, match="bound method"):
        Hook().subscribe(lambda: None)
