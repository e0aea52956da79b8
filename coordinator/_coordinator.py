"""The coordinator: one stop for many threads and tasks."""

import inspect
import threading
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from types import TracebackType
from typing import Any, Self

from stepkeeper._base import Duration, Latch, Thread, log, optional, to_seconds, wrapped_in
from stepkeeper.stats import StepStatsCollector

from . import _errors
from ._async_wait import shielded, wait_async, wait_for_either
from ._ctrl_c import interrupt_in, unwatch_finalizers, watch_finalizers
from ._exit import arm_exit
from ._join import Join
from ._members import ForeignMember
from ._reasons import REQUESTED, StopReason
from ._signals import DEFAULT_SIGNALS
from ._stop import Block, Control, Stop

ExceptionTypes = type[BaseException] | Iterable[type[BaseException]]
ExcInfo = tuple[type[BaseException] | None, BaseException | None, TracebackType | None]

GRACE_SECS = 120


class Coordinator:
    """Lets threads and tasks stop together, and hands their errors to whoever joins them.

    Leaving `with Coordinator() as coord:` requests the stop and joins.

    Args:
        clean_stop_exception_types: errors that stop it without being raised again. By default,
            `OutOfRangeError`.
        stats: the collector that its loopers record into. By default, a new one.
    """

    def __init__(
        self,
        clean_stop_exception_types: ExceptionTypes | None = None,
        *,
        stats: StepStatsCollector | None = None,
    ) -> None:
        self._control = Control(_exception_types(clean_stop_exception_types))
        self.stats = StepStatsCollector() if stats is None else stats

    @property
    def joined(self) -> bool:
        """Whether a `join` has ended since the last `clear_stop`."""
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
        """Ask everything to stop. Safe in a signal handler, a log handler and a finalizer.

        Args:
            ex: an error, or `sys.exc_info()`, for `join` to raise. After `join`, this call raises it.
        """
        error = ex[1] if isinstance(ex, tuple) and len(ex) == 3 else ex
        stop = self._control.stop
        if error is None or (isinstance(error, BaseException) and stop.is_clean(error)):
            stop.request(REQUESTED)
        elif not isinstance(error, BaseException):
            stop.request(REQUESTED)
            raise TypeError(f"request_stop takes an exception, an exc_info tuple or None; got {ex!r}")
        else:
            # The error is added before `joined` is read, and `join` does the reverse: so one raises it.
            stop.fail(error)
            arm_exit()
            if stop.joined:
                _errors.unclaimed.pop(id(error), None)
                raise error

    def should_stop(self) -> bool:
        """Whether a stop has been requested."""
        return self._control.stop.requested.is_set

    def wait_for_stop(self, timeout: Duration | None = None) -> bool:
        """Block until a stop is requested or `timeout` passes, and return `should_stop()`."""
        return self._stop.requested.wait(optional(to_seconds, timeout, "timeout"))

    async def wait_for_stop_async(self, timeout: Duration | None = None) -> bool:
        """`wait_for_stop` for asyncio and trio: wait up to `timeout`, and return `should_stop()`."""
        return await wait_async(self._stop.requested, optional(to_seconds, timeout, "timeout"))

    def clear_stop(self) -> None:
        """Make the coordinator usable again. An error that nobody joined for is logged.

        Inside `with coord:` a signal cannot be cleared: this raises what it calls for.
        """
        stop = self._stop
        if self._control.block is Block.INSIDE and (signalled := stop.interruption()):
            raise signalled
        if not stop.requested.is_set:
            stop.joined = False
            return
        self._control.renew_stop()
        for error in stop.errors:
            if _errors.unclaimed.pop(id(error), None) is not None:
                log.error("clear_stop dropped an error that nobody joined for", exc_info=error)

    def stop_on_exception(self) -> _StopOnException:
        """A context manager and decorator that passes an error to `request_stop` and swallows it."""
        return _StopOnException(self)

    def stop_on_signals(self, *signals: int) -> None:
        """Stop on `signals` (default: SIGTERM, SIGINT, SIGHUP, SIGUSR1) until `join` ends."""
        self._control.signal_listener().listen(signals or DEFAULT_SIGNALS)

    def stop_after(self, seconds: Duration) -> None:
        """Request a stop once `seconds` have passed, unless a `join` has ended by then."""
        secs = to_seconds(seconds, "seconds")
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
            advice = "For async code, start a task that awaits wait_for_stop_async() first"
            raise TypeError(f"on_stop takes a plain function with no arguments; got {callback!r}. {advice}")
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
        self._control.members.add(thread)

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

        With no error, it raises what a handled signal calls for: `Preempted` or `KeyboardInterrupt`.
        Inside `with coord:` that is left to the end of the block.

        Args:
            threads: more threads to wait for, besides the registered ones.
            stop_grace_period_secs: how long they have to end after a stop. Any that outlive it are a
                `RuntimeError`, or a note on the first error, that shows where each is standing.
            ignore_live_threads: only log those that outlive it.
        """
        join = None
        try:
            while True:
                try:
                    join = join or Join(self._stop, self._control.members, threads, stop_grace_period_secs)
                    join.block_this_thread()
                    watch_finalizers(join, self._on_dropped_interrupt)
                    for latch, timeout, other in join.waits():
                        latch.wait(timeout, other)
                    break
                except KeyboardInterrupt as interrupt:
                    self._interrupt_join(interrupt)
        finally:
            unwatch_finalizers(join)
        self._conclude(join, ignore_live_threads)

    async def join_async(
        self,
        threads: Iterable[threading.Thread] | None = None,
        stop_grace_period_secs: Duration = GRACE_SECS,
        ignore_live_threads: bool = False,
    ) -> None:
        """`join` for asyncio and trio, with the same arguments and errors."""
        await self._join_async(threads, stop_grace_period_secs, ignore_live_threads, shield=False)

    def __enter__(self) -> Self:
        watch_finalizers(self, self._on_dropped_interrupt)
        self._control.enter_block()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        try:
            if self._leave(error):
                self.join()
        except KeyboardInterrupt as interrupt:
            if self._stop.interrupts.has_skipped_join(interrupt) and self._leave(error):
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
            if self._stop.interrupts.has_skipped_join(interrupt) and self._leave(error):
                await self._join_async(None, GRACE_SECS, ignore_live=False, shield=True)
            raise
        finally:
            self._end_block()
        return self._raise_for_signal(error)

    @property
    def _stop(self) -> Stop:
        return self._control.stop

    async def _join_async(
        self, threads: Iterable[threading.Thread] | None, grace: Duration, ignore_live: bool, shield: bool
    ) -> None:
        join = cancelled = None
        while True:
            try:
                join = join or Join(self._stop, self._control.members, threads, grace)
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
                interrupts = self._stop.interrupts
                if interrupts.note_cancellation() or not (shield or interrupts.seen_by_asyncio):
                    raise
                cancelled = error
        self._conclude(join, ignore_live)
        if cancelled is not None:
            raise cancelled

    def _conclude(self, join: Join, ignore_live: bool) -> None:
        block = self._control.block
        # A block that a signal has stopped may still be saving, and the signal may come again.
        if not (block is Block.INSIDE and self._stop.interruption()):
            self._control.release_signals()
        try:
            join.conclude(ignore_live)
            if block is Block.OUTSIDE:
                self._stop.raise_for_handled_signal()
        except BaseException as error:
            self._stop.last_raised = error
            raise

    def _on_dropped_interrupt(self, interrupt: KeyboardInterrupt) -> None:
        self._stop.interrupts.note_dropped(interrupt)

    def _interrupt_join(self, interrupt: KeyboardInterrupt) -> None:
        if self._stop.interrupts.note_in_join(interrupt):
            self._control.release_signals()
            for task in self._control.members.on_this_event_loop():
                task.unshield()
            raise interrupt

    def _end_block(self) -> None:
        try:
            self._control.end_block()
        finally:
            unwatch_finalizers(self)

    def _leave(self, error: BaseException | None) -> bool:
        """Request the stop that leaving a `with` block calls for, and return whether to join."""
        self._control.block = Block.LEAVING
        stop = self._stop
        if interrupt := interrupt_in(error):
            return not stop.interrupts.note_raised(interrupt)
        if error is not None and _errors.is_cancellation(error):
            self.request_stop()
            return not stop.interrupts.note_cancellation()
        # A task group wraps the error that a call of ours raises inside it.
        error = _errors.unwrapped(error, stop.last_raised)
        if error is None or isinstance(error, SystemExit) or _errors.only_wraps(error, stop.errors):
            self.request_stop()
        else:
            stop.joined = False  # an earlier `join` must not make this call raise before ours
            self.request_stop(error)
        return True

    def _raise_for_signal(self, error: BaseException | None) -> bool:
        """Raise what a signal calls for, unless `error` fails already. Return whether to swallow `error`."""
        if (interrupt := interrupt_in(error)) and interrupt is not error:
            raise interrupt from None  # inside a group, it would exit with status 1
        clean = error is not None and self._stop.is_clean(error)
        if (error is None or clean or _errors.exits_well(error)) and (signalled := self._stop.interruption()):
            raise signalled
        return clean


class _StopOnException:
    def __init__(self, coord: Coordinator) -> None:
        self._coord = coord

    def __call__[F: Callable[..., Any]](self, function: F) -> F:
        return wrapped_in(lambda: self, function)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if error is None or _errors.is_cancellation(error):
            return False
        thread = threading.current_thread().name
        report_error(self._coord, error, "error reported to the coordinator", thread=thread)
        return True


def control_of(coord: Coordinator) -> Control:
    """The one way in for the folders above, so that `Coordinator` itself shows only what is public."""
    return coord._control  # noqa: SLF001


def report_error(coord: Coordinator, error: BaseException, event: str, **fields: object) -> None:
    """`request_stop(error)` and a log line. The stop comes first, since a log handler may block."""
    stop, error = control_of(coord).stop, interrupt_in(error) or error
    if stop.interrupts.note_reported(error):
        raise error
    try:
        coord.request_stop(error)
    finally:
        if not stop.is_clean(error):
            log.error(event, **fields, exc_info=error)


def _exception_types(given: ExceptionTypes | None) -> tuple[type[BaseException], ...] | None:
    if given is None:
        return None
    kinds = (given,) if isinstance(given, type) else tuple(given)
    for kind in kinds:
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            raise TypeError(f"clean_stop_exception_types must hold exception classes; got {kind!r}")
    return kinds
