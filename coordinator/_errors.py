"""Telling errors from clean stops and cancellation, and keeping every one in sight."""

import sys
from collections.abc import Callable, Iterable

from ._reasons import OutOfRangeError

# Reported errors that no caller has been handed yet, by id. Printed at exit.
unclaimed: dict[int, BaseException] = {}

_LOOKED_AT = "_stepkeeper_looked_at"


def note_looked_at(errors: Iterable[BaseException]) -> None:
    """The program has read `errors`, so its exit status is its own to choose."""
    for error in errors:
        vars(error)[_LOOKED_AT] = True


def fails_the_exit(error: BaseException) -> bool:
    """Whether an error that is still unclaimed must keep the program from exiting with status 0."""
    return _LOOKED_AT not in vars(error) and not exits_well(error)


def claim_errors(errors: list[BaseException]) -> None:
    """Take `errors` off `unclaimed`. Interrupted, it leaves them on."""
    try:
        for error in errors:
            unclaimed.pop(id(error), None)
    except KeyboardInterrupt:
        unclaimed.update({id(error): error for error in errors})
        raise


def _loaded(*names: tuple[str, str]) -> tuple[type[BaseException], ...]:
    """The named exception classes, of those modules that the program has imported."""
    found = (getattr(sys.modules.get(module), name, None) for module, name in names)
    return tuple(kind for kind in found if kind is not None)


def is_clean(error: BaseException, kinds: tuple[type[BaseException], ...] | None) -> bool:
    """Whether `error` is a clean stop, for a coordinator with these `clean_stop_exception_types`."""
    if kinds is None:
        kinds = (OutOfRangeError, *_loaded(("tensorflow.python.framework.errors_impl", "OutOfRangeError")))
    return consists_of(error, kinds)


def asyncio_cancellation() -> tuple[type[BaseException], ...]:
    return _loaded(("asyncio", "CancelledError"))


def is_cancellation(error: BaseException) -> bool:
    """Whether `error` only unwinds a task or a generator, and so must be let through."""
    return consists_of(error, (GeneratorExit, *asyncio_cancellation(), *_loaded(("trio", "Cancelled"))))


def exits_well(error: BaseException | None) -> bool:
    return isinstance(error, SystemExit) and not error.code


def consists_of(error: BaseException, kinds: tuple[type[BaseException], ...]) -> bool:
    """Whether `error` is one of `kinds`, or a group of nothing else, as a task group raises."""
    return _is_made_of(error, lambda part: isinstance(part, kinds))


def only_wraps(error: BaseException, known: list[BaseException]) -> bool:
    """Whether `error` is a group of nothing but errors in `known`."""
    return _is_made_of(error, lambda part: part is not error and id(part) in map(id, known))


def _is_made_of(error: BaseException, fits: Callable[[BaseException], bool]) -> bool:
    parts = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    return fits(error) or (bool(parts) and all(_is_made_of(part, fits) for part in parts))


def unwrapped(error: BaseException | None, known: BaseException | None) -> BaseException | None:
    """`known` if `error` is a group of nothing else, and otherwise `error`."""
    return known if error is not None and known is not None and only_wraps(error, [known]) else error
