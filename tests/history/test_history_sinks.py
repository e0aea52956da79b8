"""`sinks=`: each step once, in the background, whatever the restarts."""

import contextlib
import itertools
import math
import shutil
import signal
import threading

import pytest
from cli_support import command, until

from stepkeeper import Preempted, Run, Sink
from stepkeeper._history import _feeds
from stepkeeper._run import _attempt


class Collector:
    def __init__(self):
        self.calls, self.threads = [], set()

    def __call__(self, step, values):
        self.calls.append((step, values))
        self.threads.add(threading.current_thread())

    @property
    def steps(self):
        return [step for step, _ in self.calls]


def train(folder, total, *sinks, fails_at=None, stops_at=None):
    with (
        contextlib.suppress(ZeroDivisionError, Preempted),
        Run(folder, {"w": 0} if folder else None, save_every_steps=4, sinks=sinks) as run,
    ):
        run.every(lambda step: run.log(score=-step), steps=3)
        for step in run.steps(total):
            run.log(loss=step / (step != fails_at))
            if step + 1 == stops_at:
                signal.raise_signal(signal.SIGTERM)


def expected(total):
    rows = [(step, {"score": -step} if step and step % 3 == 0 else {}) for step in range(total + 1)]
    return [(step, row | {"loss": step}) for step, row in rows[:-1]] + [each for each in rows[-1:] if each[1]]


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_each_step_comes_once_and_whole_through_a_stop_and_a_crash(tmp_path, store_for, kind):
    folder, sink = tmp_path if kind == "folder" else store_for(kind).url, Collector()
    train(folder, 12, sink, stops_at=3)
    train(folder, 12, sink, fails_at=7)
    train(folder, 12, sink)
    train(folder, 12, sink)
    assert sink.calls == expected(12)
    assert threading.current_thread() not in sink.threads


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_a_sink_that_is_added_later_gets_the_earlier_steps(tmp_path, store_for, kind):
    folder = tmp_path if kind == "folder" else store_for(kind).url
    train(folder, 5)
    train(folder, 8, sink := Collector())
    assert sink.calls == expected(8)


def test_a_run_with_no_directory_has_sinks_too():
    with Run(sinks=[sink := Collector()]) as run:
        for _ in run.steps(2):
            run.log(loss=math.inf)
    assert sink.calls == [(0, {"loss": math.inf}), (1, {"loss": math.inf})]


def test_a_sink_that_hangs_stalls_nothing_and_the_next_start_sends_the_rest(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(_attempt, "_LAST_WORDS_SECS", 0.2)
    released, seen, other = threading.Event(), [], Collector()

    def slow(step, values):
        if step == 2:
            released.wait()
        seen.append(step)

    train(tmp_path, 6, slow, other)
    assert (seen, other.calls) == ([0, 1], expected(6))
    assert "slow may lack the last metrics; the next start sends them" in caplog.text
    released.set()
    until(lambda: not any(each.name.endswith("sink-slow") for each in threading.enumerate()))
    monkeypatch.undo()
    train(tmp_path, 6, slow, other)
    assert (seen, other.calls) == (list(range(7)), expected(6))


def test_what_a_slow_sink_has_yet_to_take_waits_in_the_folder_and_not_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(_feeds, "MAX_QUEUED", 20)
    released, sink = threading.Event(), Collector()
    with Run(tmp_path, sinks=[lambda *row: released.wait() and sink(*row)]) as run:
        for step in run.steps(200):
            run.log(loss=step)
            run._training.recorder.metrics.flush()
            assert len(run._training.recorder._feeds._feeds[0]._queue) <= 20
        released.set()
    assert sink.calls == [(step, {"loss": step}) for step in range(200)]


def test_a_function_that_raises_misses_that_step_alone(tmp_path, caplog):
    scores = []
    train(tmp_path, 7, lambda step, values: scores.append(values["score"]))
    assert scores == [-3, -6]
    assert caplog.text.count("could not send metrics to lambda") == 1


class Flaky(Sink):
    """Its server loses every second request."""

    def __init__(self):
        self.stored, self.ids, self.outcomes, self.requests = [], set(), [], itertools.count()

    def open(self, run_id, name):
        self.ids.add(run_id)
        self.waiting = []
        return self.stored[-1][0] + 1 if self.stored else 0

    def __call__(self, step, values):
        self.waiting.append((step, values))

    def flush(self):
        if self.waiting and next(self.requests) % 2 == 0:
            raise ConnectionError
        self.stored, self.waiting = self.stored + self.waiting, []

    def close(self, outcome):
        self.outcomes.append(outcome)


def test_a_tracker_that_fails_is_opened_again_and_goes_on_from_what_it_has(tmp_path, monkeypatch):
    monkeypatch.setattr(_feeds, "FIRST_PAUSE_SECS", 0.001)
    train(tmp_path, 12, sink := Flaky(), stops_at=3)
    train(tmp_path, 12, sink, fails_at=7)
    train(tmp_path, 12, sink)
    assert (sink.stored, sink.outcomes, len(sink.ids)) == (expected(12), ["stopped", "failed", "finished"], 1)


def test_a_fork_and_a_fresh_start_are_other_runs_to_a_tracker(tmp_path):
    sinks = [Flaky() for _ in range(3)]
    for sink in sinks:
        sink.requests = itertools.repeat(1)
    train(tmp_path / "a", 4, sinks[0])
    command("fork", tmp_path / "a", tmp_path / "b")
    train(tmp_path / "b", 8, sinks[1])
    shutil.rmtree(tmp_path / "a" / "checkpoints")
    train(tmp_path / "a", 2, sinks[2])
    assert [sink.stored for sink in sinks] == [expected(4), expected(8), expected(2)]
    assert len(set.union(*(sink.ids for sink in sinks))) == 3


@pytest.mark.parametrize("sinks", [print, ["wandb"], [Flaky]])
def test_what_is_no_list_of_sinks_is_refused(sinks):
    with pytest.raises(TypeError, match="sink"):
        Run(sinks=sinks)
