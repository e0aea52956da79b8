"""Taking a snapshot at a chosen step, which in use is up to a clock."""

import os
from pathlib import Path

from offline_support import LOOPBACK_ONLY

from stepkeeper.looper import Schedule

# For a program of a test that imports this file.
_PATH = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
ENVIRONMENT = {**os.environ, **LOOPBACK_ONLY, "PYTHONPATH": _PATH}


def snapshot_only_on_request():
    """For the rest of this process. A test's own process has the fixture `timeless`."""
    from stepkeeper._loop import SnapshotInterval

    SnapshotInterval.secs = lambda self, attempt_secs: 1e6


def snapshot_after_step(run):
    """Called in a step. With several ranks, it is taken a few steps later."""
    await_background(run)
    run._open.boundary.jobs.snapshots.timer = Schedule(1, 0)
    run._counters.alert()


def await_background(run):
    run._open.checkpoints.written.wait()
