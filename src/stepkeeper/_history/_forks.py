"""The folder of a run that is forked from another: its metrics so far, and where it came from."""

import itertools
import os
import socket
import time
import uuid

from stepkeeper.checkpoint import CheckpointError

from ._attempts import Account, History
from ._folder import RunFolder
from ._metrics import logs_in
from ._metrics_file import Row, unspelled
from ._records import AttemptRecord, Ending, TimeSplit
from ._segments import read_metrics

_FIRST_ATTEMPT = 1


def claim_for_fork(folder: RunFolder) -> None:
    """Raises unless nothing of a run is there."""
    folder.refuse_if_not_for_a_run()
    folder.storage.claim()
    folder.refresh()
    has_history = folder.has(folder.history) or folder.attempt_numbers() or folder.has(folder.metrics)
    if has_history or folder.storage.committed():
        raise CheckpointError(f"{folder.location!r} holds a run already: choose a new directory")


def begin_fork(source: RunFolder, folder: RunFolder, step: int) -> None:
    """Record the fork as a first attempt, which took no step."""
    folder.stats.mkdir(parents=True, exist_ok=True)
    logs = logs_in(folder, _FIRST_ATTEMPT)
    for log in logs:
        log.cut(0)
    for rows in itertools.takewhile(lambda rows: not rows or rows[0]["step"] < step, read_metrics(source)):
        if earlier := [_as_logged(row) for row in rows if row["step"] < step]:
            for log in logs:
                log.append(earlier)
    for log in logs:
        log.sync()
    who = uuid.uuid4().hex, socket.gethostname(), os.getpid()
    attempt = AttemptRecord(_FIRST_ATTEMPT, *who, 1, time.time(), TimeSplit(step, 0, {}), first_step=step)
    attempt.saved_step, attempt.ending = step, Ending("forked", f"{source.location} at step {step:,}")
    History([attempt], Account()).write(folder)
    folder.send()


def _as_logged(stored: Row) -> Row:
    """The step comes first and the time second, even if someone has edited the file."""
    return {"step": stored["step"], "wall_time": 0, **unspelled(stored)}
