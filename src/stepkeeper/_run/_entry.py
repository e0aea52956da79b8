"""Taking a run's folder, and choosing the step to go on from. All but `check_shared` are rank 0's to call."""

import logging
import shutil

from stepkeeper._base._log import log
from stepkeeper._ranks._team import Team
from stepkeeper.checkpoint import Checkpointer, CheckpointError
from stepkeeper.checkpoint._storage._folder import FolderStorage, sync
from stepkeeper.checkpoint._storage._lease import LOCK_NAME
from stepkeeper.checkpoint._storage._location import (
    RUN_SUBFOLDER,
    is_a_checkpoint,
    refuse_to_write_inside,
    rewind_marker,
)


def claim_folder(checkpointer: Checkpointer) -> None:
    """The lease on the checkpoints covers the whole folder above them."""
    folder = checkpointer._directory.path.parent
    refuse_to_write_inside(folder)
    steps = list(folder.glob("step-*"))
    are_copies = any(map(is_a_checkpoint, steps)) and not checkpointer._directory.committed()
    if are_copies or (steps and (folder / LOCK_NAME).exists()):
        rename = "" if folder.name == RUN_SUBFOLDER else f", and name this one {RUN_SUBFOLDER}"
        raise CheckpointError(
            f"{str(folder)!r} holds checkpoints itself: give Run the folder above it{rename}"
        )
    checkpointer._claim()


def check_shared(directory: FolderStorage, team: Team) -> None:
    def judge(seen: list[bool]) -> None:
        shutil.rmtree(probe)
        if blind := [rank for rank, sees in enumerate(seen) if not sees]:
            raise CheckpointError(
                f"ranks {blind} do not see rank 0's {str(directory.path)!r}: "
                "all ranks need the same directory, on a file system that they share"
            )

    probe = directory.path / team.agree("open", lambda: None, lambda _: directory.stage(0).name)
    team.agree("open", probe.exists, judge)


def step_to_restore(directory: FolderStorage, resume: bool | int) -> int | None:
    """None stands for the newest."""
    steps = list(directory.committed())
    if resume is False and steps:
        raise CheckpointError(
            f"resume=False, but {str(directory.path)!r} has a checkpoint of step {steps[-1]}: "
            "choose another directory, or move that one away"
        )
    if isinstance(resume, bool):
        return None
    if steps and (marker := rewind_marker(directory.path, resume)).exists():
        if steps[-1] != resume:
            again = f"to rewind once more, delete {marker}"
            log(logging.WARNING, f"resume={resume} has rewound this run before, so it goes on; {again}")
        return None
    return resume


def go_on_from(checkpointer: Checkpointer, step: int, resume: bool | int) -> None:
    """Set the later checkpoints aside. The marker comes last, so a kill leaves the rewind to be done."""
    directory = checkpointer._directory
    if later := list(directory.committed(above=step)):
        log(logging.WARNING, f"rewound to step {step} and set steps {later} aside")
    checkpointer.rewind(step)
    wanted = set() if isinstance(resume, bool) else {rewind_marker(directory.path, resume)}
    present = set(directory.path.glob(rewind_marker(directory.path, "[0-9]*").name))
    for marker in present - wanted:
        marker.unlink()
    for marker in wanted - present:
        marker.touch()
    if present != wanted:
        sync(directory.path)
