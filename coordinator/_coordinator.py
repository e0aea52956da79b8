"""The coordinator: one stop for many threads and tasks."""

import inspect
import logging
import signal
import threading
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from types import TracebackType
from typing import Self

from stepkeeper._base import _durations
from stepkeeper._base._durations import Duration
from stepkeeper._base._latch import Latch
from stepkeeper._base._log import log
from stepkeeper._base._threads import Thread
from stepkeeper.coordinator import _dropped, _errors, _exit, _signals
from stepkeeper.coordinator._async_wait import shielded, wait_async, wait_for_either
from stepkeeper.coordinator._join import Join
from stepkeeper.coordinator._members import ForeignMember, Members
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
        self._stop = Stop(self._clean_types)
        self._members = Members()
        self._in_block = False
        self._is_leaving = False  # the block's own `join` is under way
        self._listener: _signals.Listener | None = None

    @property
    def joined(self) -> bool:
        return self._stop.joined

    @property
    def errors(self) -> list[BaseException]:
        """Every error reported since the last `clear_stop`, in order."""
        errors = self._stop.errors
        _errors.note_looked_at(errors)
        return errors

    @property
    def stop_reason(self) -> StopReason | None:
        """Why it stopped. An error outranks a signal, and a signal outranks a request."""
        _errors.note_looked_at(self._stop.errors)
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
            if stop.joined:
                _errors.unclaimed.pop(id(error), None)
                raise error

    def should_stop(self) -> bool:
        return self._stop.requested.is_set

    def wait_for_stop(self, timeout: Duration | None = None) -> bool:
        """Block until a stop is requested or `timeout` passes, and return `should_stop()`."""
        return self._stop.requested.wait(_timeout_secs(timeout))

    async def wait_for_stop_async(self, timeout: Duration | None = None) -> bool:
        """`wait_for_stop` for asyncio and trio."""
        return await wait_async(self._stop.requested, _timeout_secs(timeout))

    def clear_stop(self) -> None:
        """Make the coordinator usable again. An error that nobody joined for is logged.

        Inside `with coord:` a signal cannot be cleared: this raises what it calls for.
        """
        stop = self._stop
        if self._in_block and (signalled := stop.interruption()):
            raise signalled
        if not stop.requested.is_set:
            stop.joined = False
            return
        self._stop = Stop(self._clean_types)
        for error in stop.errors:
            if _errors.unclaimed.pop(id(error), None) is not None:
                log(logging.ERROR, "clear_stop dropped an error that nobody joined for", exc_info=error)

    def stop_on_exception(self) -> "_StopOnException":
        """A context manager and decorator that passes an error to `request_stop` and swallows it."""
        return _StopOnException(self)

    def stop_on_signals(self, *signals: int) -> None:
        """Stop on `signals` (default: SIGTERM, SIGINT, SIGHUP, SIGUSR1) until `join` ends."""
        self._listener = self._listener or _signals.Listener(self._on_handled_signal)
        self._listener.listen(signals or _signals.DEFAULT_SIGNALS)

    def stop_after(self, seconds: Duration) -> None:
        """Request a stop once `seconds` have passed, unless a `join` has ended by then."""
        secs = _durations.seconds(seconds, "seconds")
        stop, joined = self._stop, self._stop.next_join

        def expire() -> None:
            if not stop.requested.wait(secs, joined) and not joined.is_set:
                stop.request(StopReason("time_limit", f"{secs:g} s passed"))

        Thread(expire, name="stepkeeper-stop-after").start()

    def on_stop(self, callback: Callable[[], object]) -> None:
        """Call `callback` once when a stop is requested, to wake a looper that is blocked.

        It runs on a thread of its own, so it may take locks. `join` waits for it and raises its error.
        """
        if not callable(callback) or inspect.iscoroutinefunction(callback):
            raise TypeError(
                f"on_stop takes a plain function with no arguments; got {callback!r}. "
                "For async code, start a task that awaits wait_for_stop_async() first"
            )
        stop, joined = self._stop, self._stop.next_join

        def call() -> None:
            if stop.requested.wait(None, joined):
                with self.stop_on_exception():
                    callback()

        thread = Thread(call, name="stepkeeper-on-stop")
        stop.callbacks.append(ForeignMember(thread))
        thread.start()

    def register_thread(self, thread: threading.Thread) -> None:
        """Have `join` wait for `thread`."""
        self._members.add(thread)

    def raise_requested_exception(self) -> None:
        """Raise the first error that was passed to `request_stop`, if there is one."""
        self._stop.raise_error()

    def join(
        self,
        threads: Iterable[threading.Thread] | None = None,
        stop_grace_period_secs: Duration = GRACE_SECS,
        ignore_live_threads: bool = False,
    ) -> None:
        """Wait for `threads` and every registered thread and task, then raise the first error.

        After a stop they have `stop_grace_period_secs` to end. Any that outlive it are a `RuntimeError`,
        or a note on the first error, that shows where each is standing.

        With no error, it raises what a handled signal calls for: `Preempted` or `KeyboardInterrupt`.
        Inside `with coord:` that is left to the end of the block.
        """
        join = None
        try:
            while True:
                try:
                    join = join or Join(self._stop, self._members, threads, stop_grace_period_secs)
                    join.block_this_thread()
                    _dropped.listen(join, self._on_dropped_interrupt)
                    for latch, timeout, other in join.waits():
                        latch.wait(timeout, other)
                    break
                except KeyboardInterrupt as interrupt:
                    self._interrupt_join(interrupt)
        finally:
            _dropped.close(join)
        self._conclude(join, ignore_live_threads)

    async def join_async(
        self,
        threads: Iterable[threading.Thread] | None = None,
        stop_grace_period_secs: Duration = GRACE_SECS,
        ignore_live_threads: bool = False,
    ) -> None:
        """`join` for asyncio and trio."""
        await self._join_async(threads, stop_grace_period_secs, ignore_live_threads, shield=False)

    def __enter__(self) -> Self:
        _dropped.listen(self, self._on_dropped_interrupt)
        self._in_block = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        try:
            if self._leave(error):
                self.join()
        except KeyboardInterrupt as interrupt:
            if self._missed_the_join(interrupt) and self._leave(error):
                self.join()
            raise
        finally:
            self._end_block()
        return self._raise_for_signal(error)

    async def __aenter__(self) -> Self:
        self._stop.interrupts.watch_asyncio()
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        try:
            if self._leave(error):
                await self._join_async(None, GRACE_SECS, ignore_live=False, shield=True)
        except KeyboardInterrupt as interrupt:
            if self._missed_the_join(interrupt) and self._leave(error):
                await self._join_async(None, GRACE_SECS, ignore_live=False, shield=True)
            raise
        finally:
            self._end_block()
        return self._raise_for_signal(error)

    async def _join_async(
        self, threads: Iterable[threading.Thread] | None, grace: Duration, ignore_live: bool, shield: bool
    ) -> None:
        join = cancelled = None
        while True:
            try:
                join = join or Join(self._stop, self._members, threads, grace)
                self._stop.interrupts.watch_asyncio()
                with shielded() if shield or cancelled is not None else nullcontext():
                    # Tasks that were just spawned get to start. Twice, as trio runs a batch in any order.
                    await wait_async(Latch(), 0)
                    await wait_async(Latch(), 0)
                    for wait in join.waits():
                        await wait_for_either(*wait)
                break
            except KeyboardInterrupt as interrupt:
                self._interrupt_join(interrupt)
            except _errors.asyncio_cancellation() as error:  # `Task.cancel` goes through a shield
                if self._note_cancellation() or not (shield or self._stop.interrupts.seen_by_asyncio):
                    raise
                cancelled = error
        self._conclude(join, ignore_live)
        if cancelled is not None:
            raise cancelled

    def _conclude(self, join: Join, ignore_live: bool) -> None:
        # A block that a signal has stopped may still be saving, and the signal may come again.
        if not (self._in_block and self._stop.interruption()):
            self._release_signals()
        try:
            join.conclude(ignore_live)
            if not (self._in_block or self._is_leaving):
                self._stop.raise_for_handled_signal()
        except BaseException as error:
            self._stop.last_raised = error
            raise

    def _is_clean(self, error: BaseException) -> bool:
        return _errors.is_clean(error, self._clean_types)

    def _report(self, error: BaseException, event: str, **fields: object) -> None:
        """`request_stop(error)` and a log line. The stop comes first, since a log handler may block."""
        error = _errors.interrupt_in(error) or error
        on_main_thread = threading.current_thread() is threading.main_thread()
        if isinstance(error, KeyboardInterrupt) and on_main_thread and self._note_interrupt(error):
            raise error
        try:
            self.request_stop(error)
        finally:
            if not self._is_clean(error):
                log(logging.ERROR, event, **fields, exc_info=error)

    def _on_signal(self, signum: int) -> None:
        self._stop.request(StopReason.for_signal(signum))

    def _on_handled_signal(self, signum: int) -> bool:
        interrupts = self._stop.interrupts
        interrupts.handled += signum == signal.SIGINT
        self._stop.signal_is_unraised = True
        self._on_signal(signum)
        return signum == signal.SIGINT and interrupts.handled > 1

    def _on_dropped_interrupt(self, interrupt: KeyboardInterrupt) -> None:
        self._stop.interrupts.deferred = interrupt
        self._note_interrupt(interrupt)

    def _end_block(self) -> None:
        try:
            self._is_leaving = self._stop.signal_is_unraised = False
            self._release_signals()
        finally:
            _dropped.close(self)

    def _release_signals(self) -> None:
        if listener := self._listener:
            listener.close()
            self._listener = None

    def _note_interrupt(self, interrupt: KeyboardInterrupt) -> bool:
        """Stop for a Ctrl-C, and return whether it is a second one."""
        is_second = self._stop.interrupts.note_raised(interrupt)
        self._on_signal(signal.SIGINT)
        return is_second

    def _note_cancellation(self) -> bool:
        """Stop if asyncio cancelled for a Ctrl-C, and return whether there has been a second one."""
        if self._stop.interrupts.seen_by_asyncio:
            self._on_signal(signal.SIGINT)
        return self._stop.interrupts.twice

    def _interrupt_join(self, interrupt: KeyboardInterrupt) -> None:
        if self._note_interrupt(interrupt):
            self._stop.interrupts.deferred = None
            self._release_signals()
            for task in self._members.on_event_loop_of(threading.get_ident()):
                task.unshield()
            raise interrupt
        self._stop.interrupts.deferred = interrupt

    def _missed_the_join(self, interrupt: KeyboardInterrupt) -> bool:
        """Whether this is a first Ctrl-C that came while leaving a block, but not while `join` waited."""
        return interrupt is not self._stop.interrupts.first_raised and not self._note_interrupt(interrupt)

    def _stop_for_exit(self) -> bool:
        """Request a stop because the interpreter is exiting, and return whether to wait for loopers."""
        self.request_stop()
        return not self._stop.interrupts.twice

    def _leave(self, error: BaseException | None) -> bool:
        """Request the stop that leaving a `with` block calls for, and return whether to join."""
        self._in_block, self._is_leaving = False, True
        if interrupt := _errors.interrupt_in(error):
            return not self._note_interrupt(interrupt)
        if error is not None and _errors.is_cancellation(error):
            self.request_stop()
            return not self._note_cancellation()
        # A task group wraps the error that a call of ours raises inside it.
        error = _errors.unwrapped(error, self._stop.last_raised)
        if error is None or isinstance(error, SystemExit) or _errors.only_wraps(error, self._stop.errors):
            self.request_stop()
        else:
            self._stop.joined = False  # an earlier `join` must not make this call raise before ours
            self.request_stop(error)
        return True

    def _raise_for_signal(self, error: BaseException | None) -> bool:
        """Raise what a signal calls for, unless `error` fails already. Return whether to swallow `error`."""
        if (interrupt := _errors.interrupt_in(error)) and interrupt is not error:
            raise interrupt from None  # inside a group, it would exit with status 1
        clean = error is not None and self._is_clean(error)
        if (error is None or clean or _errors.exits_well(error)) and (signalled := self._stop.interruption()):
            raise signalled
        return clean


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


def _timeout_secs(timeout: Duration | None) -> float | None:
    return None if timeout is None else _durations.seconds(timeout, "timeout")
