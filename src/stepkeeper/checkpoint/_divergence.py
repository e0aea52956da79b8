"""Whether a checkpoint has diverged: an array holds NaN or infinity that the last sound one's did not."""

from collections.abc import Container, Iterable

import numpy as np

from ._catalog import CheckpointInfo, Checkpoints, last_sound_step
from ._errors import DamagedCheckpointError
from ._format import Divergence, NotFinite, read_file, read_manifest
from ._snapshot import FINITE, NAN, worst_values
from ._storage import Storage

# How many checkpoints of release 0.1 are read, at most, in search of a sound one.
_MOST_UNSCANNED = 10


def merge_ranks(found: Iterable[NotFinite]) -> list[NotFinite]:
    """Each array once, with the worst that any rank holds."""
    worst_last = sorted(found, key=lambda row: row.worst)
    return list({(row.name, row.key): row for row in worst_last}.values())


def find_divergence(
    step: int, not_finite: list[NotFinite], names: Container[str], earlier: Checkpoints
) -> Divergence | None:
    """Judge the checkpoint of `step`, whose state has `names`, against those `earlier`."""
    previous = earlier[max(earlier)].diverged if earlier else None
    sound_step = last_sound_step(earlier)
    if sound_step is None:  # this is the first, or the sound ones were moved away
        is_unhealed = previous and previous.array in (_label(row, names) for row in not_finite)
        return previous if is_unhealed else None
    row = _first_worse(not_finite, earlier[sound_step])
    # Release 0.1 did not scan, so its newest checkpoints may have diverged themselves.
    unscanned = [each for each in earlier if earlier[each].not_finite is None and each < sound_step]
    nans = [each for each in not_finite if each.worst == NAN]
    for _ in range(_MOST_UNSCANNED):
        if row is None and nans and unscanned and earlier[sound_step].not_finite is None:
            sound_step = unscanned.pop()
            row = _first_worse(nans, earlier[sound_step])
    if row is None:
        return None
    value = "NaN" if row.worst == NAN else "infinity"
    return Divergence(_label(row, names), value, previous.since if previous else step, sound_step)


def account_of(diverged: Divergence, saved_steps: Container[int], storage: Storage) -> str:
    """What has happened, and the way back. It follows the word "diverged"."""
    array, value, since, sound_step = diverged
    what = f"by step {since:,}: {array!r} holds {value}, which it did not at step {sound_step:,}"
    if sound_step not in saved_steps:
        return what
    way_back = f"go back to it with resume={sound_step}"
    if marker := storage.rewind_marker(sound_step):
        way_back += f", after deleting {marker}"
    return f"{what}. That checkpoint is kept: {way_back}"


def _label(row: NotFinite, names: Container[str]) -> str:
    # The arrays that are names themselves may share a file, which is under no name of the state.
    return row.key if row.key == row.name or row.name not in names else f"{row.name}/{row.key}"


def _first_worse(not_finite: list[NotFinite], sound: CheckpointInfo) -> NotFinite | None:
    before = {(row.name, row.key): row.worst for row in sound.not_finite or ()}
    worse = [row for row in not_finite if row.worst > before.get((row.name, row.key), FINITE)]
    try:
        return _first_that_was_better(worse, sound)
    except DamagedCheckpointError:
        return worse[0]  # what cannot be compared must not pass for sound


def _first_that_was_better(rows: list[NotFinite], sound: CheckpointInfo) -> NotFinite | None:
    """An array that the sound checkpoint lacks, such as a mask that was built later, has not got worse."""
    if not rows:
        return None
    files = read_manifest(sound.folder).files
    homes = {(file.name, array[0]): file for file in files for array in file.arrays}
    loaded = None
    for row in rows:
        if (file := homes.get((row.name, row.key))) is None:
            continue
        if sound.not_finite is not None:
            return row
        # Release 0.1 did not record what its arrays held.
        if loaded is None or loaded[0] is not file:
            loaded = file, read_file(sound.folder, file)
        memory = loaded[1][row.key].reshape(-1).view(np.uint8)
        if not memory.size or worst_values(memory, np.zeros(1, np.intp), row.element)[0] < row.worst:
            return row
    return None
