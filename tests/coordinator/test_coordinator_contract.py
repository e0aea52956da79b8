"""What a program written for TensorFlow's Coordinator relies on."""

import sys
import threading
from datetime import timedelta
from importlib.util import find_spec

import pytest

from stepkeeper import Coordinator, OutOfRangeError, StepStatsCollector


def started(target, *args, **options):
    thread = threading.Thread(target=target, args=args, daemon=True, **options)
    thread.start()
    return thread


def test_a_request_is_seen_by_every_way_of_asking():
    coord = Coordinator()
    assert not coord.should_stop()
    assert not coord.wait_for_stop(0)
    assert not coord.wait_for_stop(timedelta(milliseconds=1))
    assert coord.stop_reason is None
    coord.request_stop()
    assert coord.should_stop()
    assert coord.wait_for_stop()
    assert coord.stop_reason.kind == "requested"


def test_join_waits_for_given_and_registered_threads():
    coord = Coordinator()
    threads = [started(coord.wait_for_stop) for _ in range(4)]
    coord.register_thread(threads[0])
    coord.register_thread(threads[1])
    started(coord.request_stop)
    assert not coord.joined
    coord.join(threads[1:])
    assert coord.joined
    assert not any(thread.is_alive() for thread in threads)


@pytest.mark.parametrize("as_tuple", [False, True])
def test_join_raises_the_error_itself_with_its_traceback(as_tuple):
    coord, error = Coordinator(), KeyError("x")

    def fail_here():
        try:
            raise error
        except KeyError:
            coord.request_stop(sys.exc_info() if as_tuple else error)

    with pytest.raises(KeyError) as caught:
        coord.join([started(fail_here)])
    assert caught.value is error
    assert "fail_here" in [entry.name for entry in caught.traceback]
    assert coord.stop_reason.kind == "error"
    assert coord.stop_reason.detail == "KeyError: 'x'"


def test_an_empty_exc_info_is_a_plain_request():
    coord = Coordinator()
    coord.request_stop((None, None, None))
    coord.join()
    assert coord.stop_reason.kind == "requested"


def test_an_error_reported_after_join_is_raised_in_the_reporter():
    coord = Coordinator()
    coord.join()
    with pytest.raises(ValueError, match="late"):
        coord.request_stop(ValueError("late"))
    with pytest.raises(KeyError), coord.stop_on_exception():
        raise KeyError
    coord.request_stop(OutOfRangeError())
    assert len(coord.errors) == 2


def test_stop_on_exception_swallows_as_a_block_and_as_a_decorator():
    coord = Coordinator()

    @coord.stop_on_exception()
    def divide(by):
        return 6 // by

    assert divide(2) == 3
    assert not coord.should_stop()
    assert divide(0) is None
    with coord.stop_on_exception():
        raise KeyError
    assert [type(error) for error in coord.errors] == [ZeroDivisionError, KeyError]
    with pytest.raises(ZeroDivisionError):
        coord.raise_requested_exception()


def test_raise_requested_exception_is_quiet_without_an_error():
    coord = Coordinator()
    coord.request_stop()
    assert coord.raise_requested_exception() is None


def test_a_coordinator_is_reusable_after_clear_stop():
    coord = Coordinator()
    for error in (ValueError(), KeyError()):
        coord.request_stop(error)
        with pytest.raises(type(error)):
            coord.join()
        coord.clear_stop()
        assert (coord.should_stop(), coord.joined, coord.errors, coord.stop_reason) == (
            False,
            False,
            [],
            None,
        )


def test_clear_stop_without_a_stop_keeps_waiters_waiting_for_the_next():
    coord = Coordinator()
    waiter = started(coord.wait_for_stop)
    coord.clear_stop()
    coord.request_stop()
    coord.join([waiter], stop_grace_period_secs=30)
    assert not waiter.is_alive()


@pytest.mark.parametrize(
    ("types", "error", "clean"),
    [
        (None, OutOfRangeError(), True),
        (None, StopIteration(), False),
        (None, ExceptionGroup("", [OutOfRangeError()]), True),
        (None, ExceptionGroup("", [OutOfRangeError(), KeyError()]), False),
        ((), OutOfRangeError(), False),
        ([LookupError], KeyError(), True),
        (StopIteration, StopIteration(), True),
        ((KeyError,), OutOfRangeError(), False),
    ],
)
def test_only_the_clean_types_stop_without_an_error(types, error, clean):
    coord = Coordinator(types)
    coord.request_stop(error)
    assert coord.should_stop()
    if clean:
        coord.join()
    else:
        with pytest.raises(type(error)):
            coord.join()


def test_the_given_collector_is_used():
    stats = StepStatsCollector()
    assert Coordinator(stats=stats).stats is stats


@pytest.mark.parametrize(
    ("misuse", "kind", "message"),
    [
        (lambda coord: Coordinator([ValueError()]), TypeError, "exception classes"),
        (lambda coord: coord.request_stop("oops"), TypeError, "'oops'"),
        (lambda coord: coord.request_stop(ValueError), TypeError, "ValueError"),
        (lambda coord: coord.register_thread(print), TypeError, "joins threads"),
        (lambda coord: coord.join([3]), TypeError, "joins threads"),
        (lambda coord: coord.join(stop_grace_period_secs=-1), ValueError, "stop_grace_period_secs"),
        (lambda coord: coord.wait_for_stop(-1), ValueError, "timeout"),
        (lambda coord: coord.wait_for_stop("1"), TypeError, "timeout"),
        (lambda coord: coord.stop_after(float("nan")), ValueError, "0 or more"),
        (lambda coord: coord.on_stop(None), TypeError, "on_stop"),
        (lambda coord: coord.on_stop(coord.join_async), TypeError, "plain function"),
        (lambda coord: coord.stop_on_signals("TERM"), TypeError, "'TERM'"),
        (lambda coord: coord.stop_on_signals(9), ValueError, "can handle"),
    ],
)
def test_bad_input_gets_an_error_that_names_it(misuse, kind, message):
    with pytest.raises(kind, match=message):
        misuse(Coordinator())


TENSORFLOW_PROGRAM = """
    import tensorflow as tf
    import stepkeeper

    def program(train):
        seen = []

        class Counter(train.LooperThread):
            def start_loop(self):
                self._call = 0
                seen.append(("start", self.daemon, self._timer_interval_secs))

            def run_loop(self):
                self._call += 1
                self._target(self._call, *self._args, **self._kwargs)
                if self._call == 3:
                    self._coord.request_stop()

            def stop_loop(self):
                seen.append("stop")

        def run_out():
            raise tf.errors.OutOfRangeError(None, None, "no more")

        coord = train.Coordinator()
        Counter(coord, 0, lambda *args, **kwargs: seen.append((args, kwargs)), ["a"], {"b": 1}).start()
        coord.join()
        for target in (run_out, lambda: 1 / 0):
            coord.clear_stop()
            train.LooperThread.loop(coord, None, target)
            try:
                coord.join()
            except Exception as error:
                seen.append(type(error))
            seen.append((coord.should_stop(), coord.joined))
        return seen

    theirs, ours = program(tf.compat.v1.train), program(stepkeeper)
    assert ours == theirs, (ours, theirs)
    print(len(ours))
"""


@pytest.mark.skipif(not find_spec("tensorflow"), reason="needs TensorFlow")
def test_a_tensorflow_program_does_the_same_after_changing_its_import(run_program):
    result = run_program(TENSORFLOW_PROGRAM)
    assert (result.returncode, result.stdout) == (0, "8\n"), result.stderr
