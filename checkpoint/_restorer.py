"""Choosing the newest checkpoint that is whole on every rank, and restoring it."""

import contextlib
import logging
from collections.abc import Callable, Iterator, MutableMapping
from pathlib import Path
from typing import Any

from stepkeeper.checkpoint._decode import plan_restore
from stepkeeper.checkpoint._directory import Directory
from stepkeeper.checkpoint._errors import CheckpointError, DamagedCheckpointError
from stepkeeper.checkpoint._reader import Reader
from stepkeeper.coordinator._log import log
from stepkeeper.coordinator._team import Team

Identity = tuple[int, int]


def identity_of(folder: Path) -> Identity | None:
    """Changes when a checkpoint is replaced or deleted."""
    try:
        status = folder.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns


class Restorer:
    def __init__(self, directory: Directory, team: Team) -> None:
        self._directory = directory
        self._team = team
        self.skipped: dict[int, Identity | None] = {}  # damaged ones, for the writer to set aside
        self.saved_ranks = team.size
        self.names_that_differed: list[str] = []

    def restore(self, state: MutableMapping[str, Any], step: int | None) -> int | None:
        def plan(reader: Reader) -> tuple[Reader, Callable[[], None]]:
            return reader, plan_restore(reader, state)

        found = self.read(step, plan)
        if found is None:
            return None
        step, (reader, apply) = found
        self.saved_ranks, self.names_that_differed = reader.manifest.ranks, reader.names_that_differ()
        self._team.agree("restore", apply, lambda _: None)
        return step

    def read(self, step: int | None, use: Callable[[Reader], Any]) -> tuple[int, Any] | None:
        """Apply `use` to the checkpoint of `step`, or to the newest that it finds no damage in."""
        faults: dict[int, tuple[Identity | None, str]] = {}
        while choice := self._team.agree("restore", lambda: None, lambda _: self._choose(step, faults)):
            chosen, folder = choice[0], self._directory.path / choice[1]
            identity, results = identity_of(folder), []

            def attempt(folder: Path = folder, results: list[Any] = results) -> str | None:
                try:
                    with _blaming(folder):
                        results.append(use(Reader(folder, self._team.rank)))
                except DamagedCheckpointError as error:
                    return str(error)
                return None

            fault = self._team.agree("restore", attempt, lambda each: next(filter(None, each), None))
            if fault is None:
                self._skip(faults)
                return chosen, results[0]
            # A reader takes no lock, so the writer may have replaced or deleted it meanwhile: look again.
            if identity is not None and identity == identity_of(folder):
                faults[chosen] = identity, fault
        return None

    def _choose(
        self, step: int | None, faults: dict[int, tuple[Identity | None, str]]
    ) -> tuple[int, str] | None:
        committed = self._directory.committed()
        where = repr(str(self._directory.path))
        if step is not None and step not in committed:
            raise CheckpointError(
                f"there is no checkpoint of step {step} in {where}; it has {list(committed)}"
            )
        if untried := [each for each in committed if each not in faults and step in (None, each)]:
            return untried[-1], committed[untried[-1]].name
        if step is not None:
            raise DamagedCheckpointError(faults[step][1])
        causes = [fault for _, fault in faults.values()]
        causes += [f"{folder.name} was set aside" for folder in self._directory.set_aside_as_damaged()]
        if causes:
            heading = f"every checkpoint in {where} is damaged. To start from zero, move that folder away."
            raise DamagedCheckpointError("\n  ".join([heading, *causes]))
        return None

    def _skip(self, faults: dict[int, tuple[Identity | None, str]]) -> None:
        for step, (identity, fault) in faults.items():
            self.skipped[step] = identity
            if self._team.rank == 0:
                log(logging.WARNING, f"{fault}; using an earlier one")


@contextlib.contextmanager
def _blaming(folder: Path) -> Iterator[None]:
    """Turn what a tree that makes no sense would raise into an error that names the checkpoint."""
    try:
        yield
    except CheckpointError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, SyntaxError) as error:
        # Not called damage, which would set it aside: its checksums hold, and the fault may be the state's.
        raise CheckpointError(f"the checkpoint {str(folder)!r} cannot be restored: {error!r:.300}") from error
