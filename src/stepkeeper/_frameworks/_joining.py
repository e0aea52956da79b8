"""What a run and a library tell each other of ranks that have uneven numbers of batches."""

from typing import Protocol


class Join(Protocol):
    """A block in which a rank that is out of data mirrors the collectives of the ranks that train on."""

    ends_with_shortest: bool  # instead, all ranks are to stop when the first is out of data

    def greatest(self, numbers: list[int]) -> list[int]:
        """Each of them, over all ranks. This is a collective."""

    def finish_step(self, numbers: list[int]) -> list[int]:
        """Mirror the other ranks until they too call this, take up their model, and return `greatest`."""


class JoinListener(Protocol):
    def note_join(self, join: Join | None) -> None:
        """Its block is entered. None is for one that is switched off."""

    def leave_join(self, has_failed: bool) -> None:
        """Its block is about to be left."""
