"""Choosing the newest checkpoint that is whole on every rank, and restoring it."""

import functools
import logging
from collections.abc import Callable, MutableMapping
from pathlib import Path
from typing import Any

from stepkeeper._base._log import log
from stepkeeper._ranks._team import Team
from stepkeeper.checkpoint._errors import CheckpointError, DamagedCheckpointError
from stepkeeper.checkpoint._format._manifest import damaged
from stepkeeper.checkpoint._format._reader import Reader
from stepkeeper.checkpoint._state._decode import plan_restore
from stepkeeper.checkpoint._storage._folder import FolderStorage, Identity, identity_of
from stepkeeper.checkpoint._storage._location import readable


class Restorer:
    def __init__(self, directory: FolderStorage, team: Team) -> None:
        self._directory = directory
        self._team = team
        self.skipped: dict[int, Identity | None] = {}  # damaged ones, for the writer to set aside
        self.adds_missing_names = False
        self.saved_ranks = team.size
        self.names_that_differed: list[str] = []

    def restore(self, state: MutableMapping[str, Any], step: int | None) -> int | None:
        asked = set(state)

        def plan(reader: Reader) -> tuple[Reader, Callable[[], None]]:
            if self.adds_missing_names:
                for name in set(state) - asked:
                    del state[name]  # added for a later checkpoint, which turned out damaged
                state.update(dict.fromkeys(name for name in reader.trees if name not in asked))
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
            identity = identity_of(folder)
            results: list[Any] = []
            attempt = functools.partial(self._attempt, chosen, folder, use, results)
            fault = self._team.agree("restore", attempt, lambda each: next(filter(None, each), None))
            if fault is None:
                self._skip(faults)
                return chosen, results[0]
            # A reader takes no lock, so the writer may have replaced or deleted it meanwhile: look again.
            if identity is not None and identity == identity_of(folder):
                faults[chosen] = identity, fault
        return None

    def _attempt(
        self, step: int, folder: Path, use: Callable[[Reader], Any], results: list[Any]
    ) -> str | None:
        """Add what `use` makes of this checkpoint to `results`, or else say how it is damaged."""
        try:
            reader = Reader(folder, self._team.rank)
            if reader.manifest.step != step:
                raise damaged(folder, f"its manifest is that of step {reader.manifest.step}")
            results.append(use(reader))
        except DamagedCheckpointError as error:
            return str(error)
        except (CheckpointError, OSError):
            raise
        except Exception as error:
            # Not called damage, which would set it aside: its checksums hold, and the state may be at fault.
            raise CheckpointError(
                f"the checkpoint {str(folder)!r} cannot be restored: {error!r:.300}"
            ) from error
        return None

    def _choose(
        self, step: int | None, faults: dict[int, tuple[Identity | None, str]]
    ) -> tuple[int, str] | None:
        committed = readable(self._directory)
        where = repr(str(self._directory.path))
        if step is not None and step not in committed:
            raise CheckpointError(
                f"there is no checkpoint of step {step} in {where}; it has {list(committed)}"
            )
        if untried := [each for each in committed if each not in faults and step in (None, each)]:
            return untried[-1], str(committed[untried[-1]].relative_to(self._directory.path))
        if step is not None:
            raise DamagedCheckpointError(faults[step][1])
        causes = [fault for _, fault in faults.values()]
        causes += [f"{folder.name} was set aside" for folder in self._directory.set_aside_as("damaged")]
        if causes:
            heading = f"every checkpoint in {where} is damaged. To start from zero, move that folder away."
            raise DamagedCheckpointError("\n  ".join([heading, *causes]))
        if rewound := self._directory.set_aside_as("rewound"):
            raise CheckpointError(
                f"`rewind` has set every checkpoint in {where} aside. Rename one such as {rewound[0].name} "
                "back to step-N or, to start from zero, move that folder away"
            )
        return None

    def _skip(self, faults: dict[int, tuple[Identity | None, str]]) -> None:
        for step, (identity, fault) in faults.items():
            self.skipped[step] = identity
            if self._team.rank == 0:
                log(logging.WARNING, f"{fault}; using an earlier one")
