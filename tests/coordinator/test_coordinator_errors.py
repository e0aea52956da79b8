"""No reported error is lost, whatever it is and whenever it comes."""

import dataclasses
import logging
import pickle
import threading
import weakref
from contextlib import nullcontext

import pytest
import structlog
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from stepkeeper import Coordinator, LooperThread, OutOfRangeError, Preempted
from stepkeeper._base import format_error
from stepkeeper.coordinator import _errors


class Falsy(Exception):
    def __len__(self):
        return 0


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    size: int = 0


def throw(error):
    raise error


def notes_of(error):
    return "\n".join(getattr(error, "__notes__", ()))


def test_an_error_after_a_clean_stop_still_reaches_join():
    coord = Coordinator()
    coord.request_stop(OutOfRangeError())
    coord.request_stop(OSError("disk full"))
    assert coord.stop_reason.kind == "error"
    with pytest.raises(OSError, match="disk full"):
        coord.join()


def test_later_errors_are_noted_once_each_on_the_first():
    coord, errors = Coordinator(), [ValueError(f"<{number}>") for number in range(30)]
    for error in [*errors, errors[3]]:
        coord.request_stop(error)
    assert coord.errors == errors
    for _ in range(2):
        with pytest.raises(ValueError, match="<0>"):
            coord.join()
    assert [notes_of(errors[0]).count(str(error)) for error in errors] == [0] + [1] * 29


@pytest.mark.parametrize("kind", [Falsy, Unprintable, Frozen, StopIteration, GeneratorExit, SystemExit])
def test_an_odd_error_is_logged_and_raised_like_any_other(kind, caplog):
    coord, error = Coordinator(), kind()
    LooperThread.loop(coord, None, throw, [error]).join()
    coord.request_stop(kind())
    with pytest.raises(kind) as caught:
        coord.join()
    assert caught.value is error
    assert kind.__name__ in notes_of(error)
    assert coord.stop_reason.detail.startswith(kind.__name__)
    assert caplog.records[0].exc_info[1] is error


def test_a_quiet_exit_in_one_looper_does_not_hide_a_real_error():
    coord = Coordinator()
    coord.request_stop(SystemExit(0))
    coord.request_stop(OSError("disk full"))
    with pytest.raises(OSError, match="disk full"):
        coord.join()


def test_an_error_is_logged_when_it_happens_with_its_looper_and_device(caplog):
    coord = Coordinator()
    LooperThread.loop(coord, 60, lambda: 1 / 0, name="saver\n%s", device="cuda:1").join()
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("stepkeeper", "ERROR")
    assert record.getMessage() == r"stepkeeper: looper failed looper='saver\n%s' device='/device:GPU:1'"
    with pytest.raises(ZeroDivisionError):
        coord.join()


@pytest.mark.parametrize("wrapper", [structlog.BoundLogger, structlog.make_filtering_bound_logger(0)])
def test_the_users_structlog_setup_wins(wrapper):
    capture = structlog.testing.LogCapture()
    structlog.configure(processors=[capture], wrapper_class=wrapper)
    try:
        with pytest.raises(ZeroDivisionError), Coordinator() as coord:
            LooperThread.loop(coord, None, lambda: 1 / 0, name="saver").join()
    finally:
        structlog.reset_defaults()
    assert [(entry["event"], entry["looper"]) for entry in capture.entries] == [("looper failed", "saver")]


def test_a_log_handler_may_call_the_coordinator_and_may_break():
    coord = Coordinator()

    class Meddler(logging.Handler):
        def emit(self, record):
            coord.request_stop(KeyError("from the handler"))
            raise OSError

    logging.getLogger("stepkeeper").addHandler(handler := Meddler())
    try:
        LooperThread.loop(coord, None, lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError, match="from the handler"):
            coord.join()
    finally:
        logging.getLogger("stepkeeper").removeHandler(handler)


def test_a_finalizer_may_request_the_stop():
    coord = Coordinator()
    weakref.finalize(threading.Event(), coord.request_stop)
    assert coord.should_stop()


def test_clear_stop_logs_an_error_that_nobody_joined_for_and_lets_go_of_it(caplog):
    coord = Coordinator()
    coord.request_stop(error := Falsy("unseen"))
    coord.clear_stop()
    assert "unseen" in caplog.text
    assert id(error) not in _errors.unclaimed


def test_errors_reported_at_once_by_many_threads_are_all_kept():
    coord, barrier = Coordinator(), threading.Barrier(16)

    def fail(number):
        barrier.wait()
        raise ValueError(number)

    for number in range(16):
        LooperThread.loop(coord, None, fail, [number])
    with pytest.raises(ValueError, match="Later error 15"):
        coord.join()
    assert sorted(error.args[0] for error in coord.errors) == list(range(16))


def test_leaving_the_block_stops_joins_and_raises_the_first_error():
    coord = Coordinator()

    def block():
        with coord:
            LooperThread.loop(coord, None, lambda: 1 / 0)
            coord.wait_for_stop()
            raise KeyError("in the block")

    with pytest.raises(ZeroDivisionError, match="in the block"):
        block()
    assert coord.joined


def test_an_error_in_the_block_joins_loopers_started_after_an_earlier_join():
    coord, ended = Coordinator(), []

    class Slow(LooperThread):
        def stop_loop(self):
            threading.Event().wait(0.05)
            ended.append(True)

    coord.join()
    Slow(coord, 60).start()
    with pytest.raises(KeyError), coord:
        raise KeyError
    assert ended == [True]


def test_a_clean_error_in_the_block_is_swallowed_and_an_exit_passes():
    with Coordinator() as coord:
        raise OutOfRangeError
    assert (coord.joined, coord.errors) == (True, [])
    with pytest.raises(SystemExit, match="3"), Coordinator() as coord:
        raise SystemExit(3)
    assert (coord.joined, coord.errors) == (True, [])


def test_preempted_crosses_a_process_boundary():
    copy = pickle.loads(pickle.dumps(Preempted(143, "SIGTERM")))
    assert (copy.code, str(copy)) == (143, "SIGTERM (status 143)")


class NoErrorIsLost(RuleBasedStateMachine, logging.Handler):
    """Each error is raised, noted on one that is raised, logged by `clear_stop`, or due to print at exit."""

    def __init__(self):
        RuleBasedStateMachine.__init__(self)
        logging.Handler.__init__(self)
        logging.getLogger("stepkeeper").addHandler(self)
        self.coord = Coordinator()
        self.reported, self.current, self.shown = [], [], []
        self.stopped = self.joined = False

    def emit(self, record):
        if "clear_stop" in record.getMessage():
            self.shown.append(str(record.exc_info[1]))

    def new_error(self, kind):
        self.stopped = True
        self.reported.append(error := kind(f"<{len(self.reported)}>"))
        self.current.append(error)
        return error

    def expect(self, expected, action):
        raised = None
        try:
            action()
        except Exception as error:
            raised = error
            self.shown += [str(error), notes_of(error)]
        assert raised is expected

    kinds = st.sampled_from([ValueError, Falsy, StopIteration])

    @rule(error=st.sampled_from([None, OutOfRangeError()]))
    def stop_cleanly(self, error):
        self.stopped = True
        self.coord.request_stop(error)

    @rule(kind=kinds, as_tuple=st.booleans())
    def report(self, kind, as_tuple):
        error = self.new_error(kind)
        given = (kind, error, None) if as_tuple else error
        self.expect(error if self.joined else None, lambda: self.coord.request_stop(given))

    @rule(kind=kinds)
    def fail_in_a_guard(self, kind):
        error = self.new_error(kind)
        self.expect(error if self.joined else None, lambda: self.coord.stop_on_exception()(throw)(error))

    @rule(kind=kinds)
    def fail_in_a_looper(self, kind):
        if not self.joined:
            looper, error = LooperThread(self.coord, None), self.new_error(kind)
            looper.start_loop = lambda: throw(error)
            looper.start()
            looper.join()

    @rule()
    def join(self):
        self.joined = True
        self.expect(next(iter(self.current), None), self.coord.join)

    @rule(kind=st.none() | kinds)
    def leave_a_block(self, kind):
        error = kind and self.new_error(kind)
        self.stopped = self.joined = True

        def block():
            with self.coord:
                if kind:
                    raise error

        self.expect(next(iter(self.current), None), block)

    @rule()
    def raise_requested_exception(self):
        self.expect(next(iter(self.current), None), self.coord.raise_requested_exception)

    @rule()
    def clear_stop(self):
        self.coord.clear_stop()
        self.current, self.stopped, self.joined = [], False, False

    @invariant()
    def agrees_with_the_model(self):
        assert self.coord.errors == self.current
        assert (self.coord.should_stop(), self.coord.joined) == (self.stopped, self.joined)

    @invariant()
    def every_error_is_accounted_for(self):
        shown = "\n".join(self.shown)
        for error in self.reported:
            assert (str(error) in shown) != (id(error) in _errors.unclaimed)

    def teardown(self):
        self.coord.clear_stop()
        logging.getLogger("stepkeeper").removeHandler(self)


TestNoErrorIsLost = NoErrorIsLost.TestCase


@pytest.mark.parametrize("method", ["join", "raise_requested_exception"])
@pytest.mark.parametrize("in_block", [False, True])
def test_the_error_that_the_caller_is_handling_is_shown_and_so_is_the_reported_ones_context(method, in_block):
    coord = Coordinator()

    def train():
        with coord.stop_on_exception():
            try:
                {}["setting"]
            except KeyError:
                raise OSError("pipe closed")  # noqa: B904
        try:
            raise ValueError("loss is NaN")
        finally:
            getattr(coord, method)()

    with pytest.raises(OSError, match="pipe closed") as caught, coord if in_block else nullcontext():
        train()
    shown = format_error(caught.value)
    assert shown.count("ValueError: loss is NaN") == shown.count("KeyError: 'setting'") == 1


def test_an_exit_does_not_hide_the_error_that_the_caller_is_handling(caplog):
    coord = Coordinator()
    coord.request_stop(SystemExit(2))
    try:
        raise ValueError("loss is NaN")
    except ValueError:
        with pytest.raises(SystemExit, match="2"):
            coord.join()
    assert "ValueError: loss is NaN" in caplog.text


def end_with(error, coord, way):
    if way == "block":
        with coord:
            raise error
    else:
        try:
            raise error
        finally:
            getattr(coord, way)()


WAYS = pytest.mark.parametrize("way", ["block", "join", "raise_requested_exception"])


@WAYS
@pytest.mark.parametrize("kind", [ValueError, SystemExit, KeyboardInterrupt])
@pytest.mark.parametrize("argument", [3, "bad config"])
def test_a_looper_that_exits_well_does_not_turn_the_callers_failure_into_success(way, kind, argument):
    coord, failure, success = Coordinator(), kind(argument), SystemExit()
    coord.request_stop(success)
    with pytest.raises(BaseException) as caught:  # noqa: PT011
        end_with(failure, coord, way)
    assert caught.value is failure
    assert id(success) not in _errors.unclaimed


@WAYS
@pytest.mark.parametrize("ending", [OutOfRangeError, SystemExit])
def test_an_exit_is_raised_in_silence_over_a_clean_end(way, ending, caplog):
    coord, success = Coordinator(), SystemExit()
    coord.request_stop(success)
    with pytest.raises(SystemExit) as caught:
        end_with(ending(), coord, way)
    assert caught.value is success
    assert caplog.text == ""


@WAYS
def test_an_error_that_request_stop_raised_after_a_join_is_shown_once_by_the_next(way):
    coord, late = Coordinator(), ValueError("the last save failed")
    coord.request_stop(OSError("pipe closed"))
    with pytest.raises(OSError, match="pipe closed"):
        coord.join()
    with pytest.raises(ValueError, match="last save"):
        coord.request_stop(late)
    for _ in range(2):
        with pytest.raises(OSError, match="pipe closed") as caught:
            end_with(late, coord, way)
        assert notes_of(caught.value).count("ValueError: the last save failed") == 1
