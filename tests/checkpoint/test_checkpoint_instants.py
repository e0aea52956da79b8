"""A Checkpointer on its own has no signal handlers, so a Ctrl-C can be raised on any of its lines."""

import threading
import time

import numpy as np
from checkpoint_support import save

from stepkeeper._base._threads import in_parallel
from stepkeeper.checkpoint import Checkpointer


def test_a_ctrl_c_in_a_save_or_close_is_raised_and_the_next_save_works(at_every_instant, tmp_path):
    checkpointers, before = [], set(threading.enumerate())
    save(tmp_path / "imports", {"w": np.zeros(3)})

    def run(arm):
        checkpointers.append(Checkpointer(tmp_path / str(len(checkpointers))))
        arm()
        checkpointers[-1].save(1, {"w": np.zeros(3)})
        checkpointers[-1].close()

    for ctrl_c, raised in at_every_instant(run):
        assert type(raised) is KeyboardInterrupt or ctrl_c.dropped, ctrl_c.where
        state = {"w": np.zeros(3)}
        with checkpointers[-1] as checkpointer:
            checkpointer.save(2, {"w": np.ones(3)})
            assert (checkpointer.restore(state), state["w"].tolist()) == (2, [1, 1, 1]), ctrl_c.where
    for checkpointer in checkpointers:
        checkpointer.close()
    for thread in set(threading.enumerate()) - before:
        if thread.is_alive():
            thread.join(30)
        assert not thread.is_alive()


def test_no_helper_is_still_copying_after_a_ctrl_c(at_every_instant):
    busy, main = [], threading.current_thread()

    def copy(item):
        if threading.current_thread() is not main:
            busy.append(item)
            time.sleep(0.002)
            busy.remove(item)

    def run(arm):
        arm()
        in_parallel(copy, range(4), threads=3)

    for ctrl_c, raised in at_every_instant(run):
        assert type(raised) is KeyboardInterrupt or ctrl_c.dropped, ctrl_c.where
        assert busy == [], ctrl_c.where
