"""The coordinator: one stop for many threads and tasks."""

import logging
import signal
import threading
from collections.abc import Callable, Generator, Iterable
from types import TracebackType
from typing import Any, Self

from stepkeeper.coordinator import _errors, _exit, _signals
from stepkeeper.coordinator._durations import Duration, seconds
from stepkeeper.coordinator._latch import Latch
from stepkeeper.coordinator._log import log
from stepkeeper.coordinator._members import ForeignMember, Member, Members, Wait, waits_to_join
from stepkeeper.coordinator._reasons import REQUESTED, StopReason
from stepkeeper.coordinator._stop import Stop
from stepkeeper.stats import StepStatsCollector
from stepkeeper.stats._span import F, wrapped_in

ExceptionTypes = type[BaseException] | Iterable[type[BaseException]]
ExcInfo = tuple[type[BaseException] | None, BaseException | None, TracebackType | None]

GRACE_SECS = 120


class Coordinator:
    """Lets threads and tasks stop together, and hands their errors to whoever joins them.

    Errors of `clean_stop_exception_types` stop it without being raised again; the default is
    `OutOfRangeError`. Its loopers record into `stats`.
    """

    def __init__(
        self,
        clean_stop_exception_types: ExceptionTypes | None = None,
        *,
        stats: StepStatsCollector | None = None,
    ) -> None:
        kinds = clean_stop_exception_types
        self._clean_types = None if kinds is None else (kinds,) if isinstance(kinds, type) else tuple(kinds)
        for kind in self._clean_types or ():
            if not (isinstance(kind, type) and issubclass(kind, BaseException)):
                raise TypeError(f"clean_stop_exception_types must hold exception classes; got {kind!r}")
        self.stats = StepStatsCollector() if stats is None else stats
        self._stop = Stop()
        self._members = Members()
        self._listener: _signals.Listener | None = None
        _exit.arm()

    @property
    def joined(self) -> bool:
        return self._stop.joined.is_set

    @property
    def errors(self) -> list[BaseException]:
        """Every error reported since the last `clear_stop`, in order."""
        return self._stop.errors.copy()

    @property
    def stop_reason(self) -> StopReason | None:
        """Why it stopped. An error outranks a signal, and a signal outranks a request."""
        return self._stop.reason

    def request_stop(self, ex: BaseException | ExcInfo | None = None) -> None:
        """Ask everything to stop. `join` raises `ex`; after `join`, this call raises it.

        Safe in a signal handler, a log handler and a finalizer.
        """
        error = ex[1] if isinstance(ex, tuple) and len(ex) == 3 else ex
        stop = self._stop
        if error is None or (isinstance(error, BaseException) and self._is_clean(error)):
            stop.request(REQUESTED)
        elif not isinstance(error, BaseException):
            stop.request(REQUESTED)
            raise TypeError(f"request_stop takes an exception, an exc_info tuple or None; got {ex!r}")
        else:
            # Added before `joined` is read, which `join` sets before it reads the errors: one of us raises.
            stop.fail(error)
            _exit.arm()
            if stop.joined.is_set:
                _errors.unclaimed.pop(id(error), None)
                raise error

    def should_stop(self) -> bool:
        return self._stop.requested.is_set

    def wait_for_stop(self, timeout: Duration | None = None) -> bool:
        """Block until a stop is requested or `timeout` passes, and return `should_stop()`."""
        return self._stop.requested.wait(None if timeout is None else seconds(timeout, "timeout"))

    async def wait_for_stop_async(self, timeout: Duration | None = None) -> bool:
        """`wait_for_stop` for asyncio and trio."""
        return await _wait_async(
            self._stop.requested, None if timeout is None else seconds(timeout, "timeout")
        )

    def clear_stop(self) -> None:
        """Make the coordinator usable again. An error that nobody joined for is still printed at exit."""
        if self._stop.requested.is_set:
            self._stop = Stop()
        else:
            self._stop.joined = Latch()

    def stop_on_exception(self) -> "_StopOnException":
        """A context manager and decorator that passes an error to `request_stop` and swallows it."""
        return _StopOnException(self)

    def stop_on_signals(self, *signals: int) -> None:
        """Stop on `signals` (default: SIGTERM, SIGINT, SIGHUP, SIGUSR1) until `join` ends."""
        self._listener = self._listener or _signals.Listener(self._on_signal)
        self._listener.listen(signals or _signals.DEFAULT_SIGNALS)

    def stop_after(self, seconds: Duration) -> None:
        """Request a stop once `seconds` have passed."""
        stop, secs = self._stop, _seconds(seconds, "seconds")
        joined = stop.joined

        def expire() -> None:
            if not stop.requested.wait(secs, joined) and not joined.is_set:
                stop.request(StopReason("time_limit", f"{secs:g} s passed"))

        threading.Thread(target=expire, name="stepkeeper-stop-after", daemon=True).start()

    def on_stop(self, callback: Callable[[], object]) -> None:
        """Call `callback` once when a stop is requested, to wake a looper that is blocked.

        It runs on a thread of its own, so it may take locks. `join` waits for it and raises its error.
        """
        stop = self._stop
        joined = stop.joined

        def call() -> None:
            if stop.requested.wait(None, joined):
                with self.stop_on_exception():
                    callback()

        thread = threading.Thread(target=call, name="stepkeeper-on-stop", daemon=True)
        thread.start()
        stop.callbacks.append(ForeignMember(thread))

    def register_thread(self, thread: threading.Thread) -> None:
        """Have `join` wait for `thread`."""
        self._members.add(_member_for(thread))

    def raise_requested_exception(self) -> None:
        """Raise the first error that was passed to `request_stop`, if there is one."""
        if (error := self._stop.claim_error([])) is not None:
            raise error

    def join(
        self,
        threads: Iterable[threading.Thread] | None = None,
        stop_grace_period_secs: Duration = GRACE_SECS,
        ignore_live_threads: bool = False,
    ) -> None:
        """Wait for `threads` and every registered thread and task, then raise the first error.

        After a stop they have `stop_grace_period_secs` to end. Any that outlive it are a `RuntimeError`,
        or a note on the first error, that shows where each is standing.
        """
        outcome: list[BaseException] = []
        joining = self._joining(threads, stop_grace_period_secs, ignore_live_threads, outcome, blocking=True)
        wait = next(joining, None)
        while wait:
            try:
                wait[0].wait(wait[1], wait[2])
                wait = next(joining, None)
            except KeyboardInterrupt as interrupt:
                try:
                    wait = joining.throw(interrupt)
                except StopIteration:
                    break
        if outcome:
            raise outcome[0]

    async def join_async(
        self,
        threads: Iterable[threading.Thread] | None = None,
        stop_grace_period_secs: Duration = GRACE_SECS,
        ignore_live_threads: bool = False,
    ) -> None:
        """`join` for asyncio and trio."""
        await _wait_async(Latch(), 0)  # tasks that were just spawned get to start
        outcome: list[BaseException] = []
        for wait in self._joining(threads, stop_grace_period_secs, ignore_live_threads, outcome):
            await _wait_async(*wait)
        if outcome:
            raise outcome[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if self._leave(error):
            self.join()
        return self._raise_for_reason(error)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        import anyio

        if self._leave(error):
            with anyio.CancelScope(shield=True):
                await self.join_async()
        return self._raise_for_reason(error)

    def _is_clean(self, error: BaseException) -> bool:
        kinds = _errors.default_clean_types() if self._clean_types is None else self._clean_types
        return _errors.consists_of(error, kinds)

    def _report(self, error: BaseException, event: str, **fields: object) -> None:
        """`request_stop(error)` and a log line. The stop comes first, since a log handler may block."""
        try:
            self.request_stop(error)
        finally:
            if not self._is_clean(error):
                log(logging.ERROR, event, **fields, exc_info=error)

    def _on_signal(self, signum: int) -> None:
        self._stop.request(StopReason.for_signal(signum))

    def _release_signals(self) -> None:
        listener, self._listener = self._listener, None
        if listener:
            listener.close()

    def _joining(
        self,
        threads: Iterable[threading.Thread] | None,
        grace: Duration,
        ignore_live: bool,
        outcome: list[BaseException],
        blocking: bool = False,
    ) -> Generator[Wait, None, None]:
        # The error to raise goes into `outcome`: a generator would turn a StopIteration into a RuntimeError.
        grace_secs = seconds(grace, "stop_grace_period_secs")
        stop = self._stop
        given = [_member_for(thread) for thread in threads or ()]
        here = threading.get_ident() if blocking else None

        def members() -> list[Member]:
            found = given + self._members.all() + (stop.callbacks if stop.requested.is_set else [])
            # A blocked event loop cannot run its tasks to their end.
            return [member for member in found if member.ident != here or member.coroutine is None]

        interrupt = None
        try:
            try:
                live = yield from waits_to_join(members, stop.requested, grace_secs)
            except KeyboardInterrupt as caught:
                if stop.interrupted or self._is_interrupted_twice():
                    raise
                interrupt, stop.interrupted = caught, True
                self._on_signal(signal.SIGINT)
                live = yield from waits_to_join(members, stop.requested, grace_secs)
        finally:
            self._release_signals()
        stop.joined.set()
        if (error := stop.claim_error(live)) is not None:
            outcome.append(error)
        elif interrupt:
            _errors.add_notes(interrupt, (member.whereabouts() for member in live))
            outcome.append(interrupt)
        elif live:
            _report_live(live, grace_secs, ignore_live)

    def _is_interrupted_twice(self) -> bool:
        return self._listener is not None and self._listener.interrupts > 1

    def _leave(self, error: BaseException | None) -> bool:
        """Request the stop that leaving a `with` block calls for, and return whether to join."""
        if isinstance(error, KeyboardInterrupt):
            # If it came out of a `join` in the block, the loopers have had their time.
            again = self._is_interrupted_twice() or self._stop.interrupted
            self._stop.interrupted = True
            self._on_signal(signal.SIGINT)
            if again:
                self._release_signals()
            return not again
        passes_through = error is None or isinstance(error, SystemExit) or _errors.is_cancellation(error)
        self.request_stop(None if passes_through else error)
        return True

    def _raise_for_reason(self, error: BaseException | None) -> bool:
        """Raise what a signal calls for, unless `error` fails already. Return whether to swallow `error`."""
        clean = error is not None and self._is_clean(error)
        exits_well = isinstance(error, SystemExit) and not error.code
        reason = self.stop_reason
        if (error is None or clean or exits_well) and reason and (interruption := reason.interruption()):
            raise interruption
        return clean


_seconds = seconds  # `stop_after` has a parameter of that name


class _StopOnException:
    def __init__(self, coord: Coordinator) -> None:
        self._coord = coord

    def __call__(self, function: F) -> F:
        return wrapped_in(lambda: self, function)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if error is None or _errors.is_cancellation(error):
            return False
        self._coord._report(
            error, "error reported to the coordinator", thread=threading.current_thread().name
        )
        return True


def _member_for(thread: Any) -> Member:
    if not (hasattr(thread, "is_alive") and hasattr(thread, "join")):
        raise TypeError(f"a coordinator joins threads; got {thread!r}")
    return getattr(thread, "_stepkeeper_member", None) or ForeignMember(thread)


def _report_live(live: list[Member], grace_secs: float, ignore: bool) -> None:
    names = ", ".join(member.name for member in live)
    if ignore:
        log(logging.INFO, "coordinator stopped with threads still running", threads=names)
        return
    error = RuntimeError(f"Coordinator stopped with threads still running after {grace_secs:g} s: {names}")
    _errors.add_notes(error, (member.whereabouts() for member in live))
    raise error


async def _wait_async(latch: Latch, timeout: float | None, other: Latch | None = None) -> bool:
    from stepkeeper.coordinator._async_wait import wait_async  # asyncio is slow to import

    if other is None:
        return await wait_async(latch, timeout)
    either = Latch()
    latch.wakers[either] = other.wakers[either] = either.set
    try:
        return latch.is_set or other.is_set or await wait_async(either, timeout)
    finally:
        del latch.wakers[either], other.wakers[either]
