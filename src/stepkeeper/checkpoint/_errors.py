"""What can go wrong with a checkpoint."""

KeyPath = tuple[object, ...]  # the keys that lead from the state to a value


class CheckpointError(RuntimeError):
    """A checkpoint, or its directory, cannot be used as asked."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are not what was written."""


class SignatureMismatchError(CheckpointError, ValueError):
    """A checkpoint does not fit the state that it was to be restored into. Nothing has been changed."""


class UnstorableError(CheckpointError, TypeError):
    """The state holds a value that a checkpoint cannot."""


def spell(path: KeyPath) -> str:
    return "state" + "".join(f"[{key!r}]" for key in path)
