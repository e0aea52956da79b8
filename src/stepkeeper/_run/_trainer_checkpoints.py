"""The checkpoints that a trainer writes when a callback asks: each is whole or absent, and two stay."""

import os
import re
from pathlib import Path

from stepkeeper._base import log, remove_path, sync

_KEPT = 2
_NAME = re.compile(r"step-([0-9]+)(\.\w+)?")
_PARTIAL = "partial-"


class TrainerCheckpoints:
    """Each is a file or a folder named `step-N`, with any suffix."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def by_step(self) -> dict[int, Path]:
        named = ((_NAME.fullmatch(path.name), path) for path in self._folder.glob("step-*"))
        return dict(sorted((int(match[1]), path) for match, path in named if match))

    def go_on_from(self, step: int) -> None:
        """Clear away what a kill has left, and set later checkpoints aside."""
        for partial in self._folder.glob(f"{_PARTIAL}step-*"):
            remove_path(partial)
        for later, path in self.by_step().items():
            if later > step:
                aside = path.rename(path.with_name(f"rewound-{path.stat().st_mtime_ns:x}-{path.name}"))
                log.warning(f"the trainer goes on from step {step:,}, so step {later:,} is now {aside}")

    def stage(self, step: int, suffix: str) -> Path:
        self._folder.mkdir(exist_ok=True)
        return self._folder / f"{_PARTIAL}step-{step}{suffix}"

    def commit(self, staged: Path) -> Path:
        sync(staged, *staged.rglob("*"))
        path = staged.with_name(staged.name.removeprefix(_PARTIAL))
        replaced = path.with_name(f"{staged.name}.old")
        if path.is_dir():  # a folder cannot be replaced in one move
            path.rename(replaced)
        os.replace(staged, path)
        sync(self._folder)
        remove_path(replaced)
        for old in list(self.by_step().values())[:-_KEPT]:
            remove_path(old)
        return path
