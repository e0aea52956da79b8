"""Keeping what a run would overwrite when it goes back behind a checkpoint that it once had."""

import itertools
import logging
from pathlib import Path

from stepkeeper._base import log
from stepkeeper._history._folder import RunFolder
from stepkeeper._history._metrics_file import copy_rows_from, is_our_metrics_file
from stepkeeper._history._records import AttemptRecord
from stepkeeper._history._tensorboard import own_files


def keep_earlier_work(
    folder: RunFolder, before: AttemptRecord | None, number: int, resumed_at: int | None
) -> None:
    """For attempt `number`. `before` is the last one that entered the run, if that is known."""
    if before and before.saved_step is not None and resumed_at is None:
        moved = _move_earlier_run(folder, number)
        log(logging.WARNING, f"the checkpoints are gone, so this is a new run; the earlier one is in {moved}")
        return
    step = resumed_at or 0
    if before is None or step < max([before.saved_step or 0, *(split.step for split in before.saves[-1:])]):
        copy = _unused(folder, "rewound-metrics-{}.jsonl")
        if copy_rows_from(folder.metrics, step, copy):
            log(logging.WARNING, f"the metrics from step {step:,} on will be replaced; a copy is in {copy}")


def _move_earlier_run(folder: RunFolder, number: int) -> Path:
    destination = _unused(folder, "earlier-run-{}")
    paths = own_files(folder.tensorboard)
    if is_our_metrics_file(folder.metrics):
        paths.append(folder.metrics)
    paths += [folder.attempt(each) for each in folder.attempt_numbers() if each != number]
    # The history goes last: after a crash in between, it has the next attempt move the rest.
    for path in [*paths, folder.history]:
        target = destination / path.relative_to(folder.path)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
    return destination


def _unused(folder: RunFolder, pattern: str) -> Path:
    return next(path for n in itertools.count(1) if not (path := folder.path / pattern.format(n)).exists())
