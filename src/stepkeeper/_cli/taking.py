"""`stepkeeper export` and `stepkeeper fork`: taking one checkpoint out of a run."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import click

from stepkeeper._base import first_few, replacing
from stepkeeper._buckets import Location, location_of
from stepkeeper._history import begin_fork, claim_for_fork, run_folder_at
from stepkeeper._ranks import Team
from stepkeeper.checkpoint import (
    RUN_STATE_NAME,
    Checkpointer,
    CheckpointError,
    LocalFiles,
    Reader,
    Search,
    Storage,
    copy_checkpoint,
    export,
    storage_at,
)

from .inspection import directory_at

_MOST_SHOWN = 5


class Choice(NamedTuple):
    """With neither, the newest whole checkpoint."""

    is_best: bool
    step: int | None

    @classmethod
    def of(cls, is_best: bool, step: int | None) -> Choice:
        if is_best and step is not None:
            raise click.UsageError("give --best or --step, not both")
        return cls(is_best, step)


def export_to(
    source: Location, choice: Choice, name: str | None, rank: int | None, output: Path
) -> list[str]:
    """Returns the lines to print."""
    import tqdm

    storage = _storage_of(source)
    output = output / "model.safetensors" if output.is_dir() else output
    if _is_in_a_checkpoint(output):
        raise ValueError(f"{str(output)!r} is inside a checkpoint, which must stay as it is: write elsewhere")

    def write(reader: Reader) -> list[str]:
        output.parent.mkdir(parents=True, exist_ok=True)
        with replacing(output) as file:
            done = export(reader, name, rank, file)
        size = tqdm.tqdm.format_sizeof(done.nbytes, "B")
        contents = f"{done.arrays:,} arrays, {size} of safetensors"
        lines = [f"wrote {done.name!r} of step {done.step:,} to {output}: {contents}"]
        if done.left_out:
            lines.append(f"left out, since they are not arrays: {first_few(done.left_out, _MOST_SHOWN)}")
        if done.differing:
            keys = first_few(done.differing, _MOST_SHOWN)
            lines.append(f"taken from the first rank, since they differ by rank: {keys}")
        return lines + _warnings(reader)

    return _use(storage, choice, write)


def fork(source: Location, choice: Choice, destination: Location) -> list[str]:
    """Returns the lines to print."""
    run, new = run_folder_at(location_of(source)), run_folder_at(location_of(destination))
    storage = _storage_of(source)

    def copy(reader: Reader) -> Reader:
        if RUN_STATE_NAME not in reader.trees:
            raise CheckpointError(
                f"{reader.location!r} was not saved by a Run, so no run could go on from it"
            )
        if not new.storage.is_claimed:
            claim_for_fork(new)
        copy_checkpoint(reader, new.storage)
        return reader

    try:
        reader = _use(storage, choice, copy)
        run.refresh()
        begin_fork(run, new, step := reader.manifest.step)
    finally:
        new.storage.release()
    return [f"forked step {step:,}: a Run in {destination} goes on from there", *_warnings(reader)]


def _storage_of(source: Location) -> Storage:
    """Of a run, of a directory of checkpoints, or of one checkpoint."""
    return directory_at(source) or storage_at(location_of(source))


def _use[T](storage: Storage, choice: Choice, use: Callable[[Reader], T]) -> T:
    step = choice.step
    if choice.is_best and (step := Checkpointer(storage.location).best_step()) is None:
        raise CheckpointError(
            f"no checkpoint in {storage.location!r} was kept as the best, as keep_best would"
        )
    if (result := Search(storage, Team()).newest(use, step)) is None:
        raise CheckpointError(f"there is no checkpoint in {storage.location!r}")
    return result


def _is_in_a_checkpoint(path: Path) -> bool:
    return LocalFiles(Path(os.path.realpath(path)).parent).is_one_checkpoint()


def _warnings(reader: Reader) -> list[str]:
    if not (diverged := reader.manifest.diverged):
        return []
    return [
        f"it has diverged, with {diverged.value} in {diverged.array}: --step {diverged.sound_step} is sound"
    ]
