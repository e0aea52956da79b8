"""Whether a checkpoint has diverged: an array holds NaN or infinity that the last sound one's did not."""

from collections.abc import Container, Iterable
from pathlib import Path

import numpy as np

from stepkeeper.checkpoint._catalog import Summaries, last_sound_step
from stepkeeper.checkpoint._errors import DamagedCheckpointError
from stepkeeper.checkpoint._manifest import Divergence, NotFinite, read_manifest
from stepkeeper.checkpoint._not_finite import FINITE, NAN, worst_values
from stepkeeper.checkpoint._tensor_file import read_file


def merge_ranks(found: Iterable[NotFinite]) -> list[NotFinite]:
    """Each array once, with the worst that any rank holds."""
    merged: dict[tuple[str, str], NotFinite] = {}
    for row in found:
        merged[row.name, row.key] = max(
            row, merged.get((row.name, row.key), row), key=lambda each: each.worst
        )
    return list(merged.values())


def find_divergence(
    step: int, not_finite: list[NotFinite], names: Container[str], earlier: Summaries
) -> Divergence | None:
    """Judge the checkpoint of `step`, whose state has `names`, against those `earlier`."""
    sound_step = last_sound_step(earlier)
    if sound_step is None:
        return None
    sound = earlier[sound_step]
    before = {(row.name, row.key): row.worst for row in sound.not_finite or ()}
    worse = [row for row in not_finite if row.worst > before.get((row.name, row.key), FINITE)]
    try:
        row = _first_that_was_better(worse, sound.folder, is_scanned=sound.not_finite is not None)
    except DamagedCheckpointError:
        row = worse[0]  # what cannot be compared must not pass for sound
    if row is None:
        return None
    previous = earlier[max(earlier)].diverged
    # The arrays that are names themselves share a file, which is under no name of the state.
    array = row.key if row.key == row.name or row.name not in names else f"{row.name}/{row.key}"
    value = "NaN" if row.worst == NAN else "infinity"
    return Divergence(array, value, previous.since if previous else step, sound_step)


def _first_that_was_better(rows: list[NotFinite], sound: Path, is_scanned: bool) -> NotFinite | None:
    """An array that the sound checkpoint lacks, such as a mask that was built later, has not got worse."""
    if not rows:
        return None
    files = read_manifest(sound).files
    homes = {(file.name, array[0]): file for file in files for array in file.arrays}
    loaded = None
    for row in rows:
        if (file := homes.get((row.name, row.key))) is None:
            continue
        if is_scanned:
            return row
        # Release 0.1 did not record what its arrays held.
        if loaded is None or loaded[0] is not file:
            loaded = file, read_file(sound, file)
        memory = loaded[1][row.key].reshape(-1).view(np.uint8)
        if not memory.size or worst_values(memory, np.zeros(1, np.intp), row.element)[0] < row.worst:
            return row
    return None
