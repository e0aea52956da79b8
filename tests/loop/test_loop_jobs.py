import signal
import threading

import numpy as np
import pytest

from stepkeeper import Checkpointer, Preempted, Run, ScopedAllocatorOptions
from stepkeeper._loop import _meetings


def counts(run):
    return {row.name: row.count for row in run.stats.summary()}


def records(run, name):
    return [node for node in run.stats.device_step_stats().node_stats if node.node_name == name]


def test_jobs_fire_by_steps_and_epochs_and_everything_is_recorded():
    seen = []
    with Run() as run:
        run.every(lambda step: seen.append(("steps", step)), steps=4, name="often")
        run.every(lambda step: seen.append(("epochs", step)), epochs=2, name="seldom")
        for _ in run.epochs(4):
            list(run.batches("abc"))
    assert seen == [("steps", 4), ("epochs", 6), ("steps", 8), ("steps", 12), ("epochs", 12)]
    assert counts(run).items() >= {"step": 12, "data": 12, "often": 3, "seldom": 2, "epoch_end": 4}.items()


@pytest.mark.parametrize("loop", ["steps", "batches", "end_step"])
def test_many_steps_are_all_counted_in_bounded_memory(loop):
    with Run() as run:
        for _ in {"steps": run.steps, "batches": lambda n: run.batches(range(n)), "end_step": range}[loop](
            50_000
        ):
            if loop == "end_step":
                run.end_step()
        series = run.stats.series("step")
        assert len(series.spans) + sum(len(laps.marks) for laps in series.laps) < 20_000
    assert counts(run)["step"] == run.step == 50_000


def test_then_gets_a_snapshot_in_the_background():
    weights, got, go = np.zeros(3), [], threading.Event()

    def then(value):
        go.wait()
        got.append(
            (value["w"].tolist(), value["notes"], threading.current_thread() is threading.main_thread())
        )

    notes = []
    with Run() as run:
        run.every(lambda step: {"w": weights, "notes": notes}, steps=2, then=then)
        for step in run.steps(3):
            weights += 1
            notes.append(step)
            # Not reached before `then` has ended, so the last step lets it go.
            if step == 2:
                go.set()
    assert got == [([2.0] * 3, [0, 1], False)]


def test_a_timed_job_is_put_off_while_its_then_runs_and_a_counted_one_waits():
    timed, counted, go = [], [], threading.Event()
    with Run() as run:
        run.every(timed.append, seconds=0, then=lambda _: go.wait())
        run.every(lambda step: step, steps=1, then=counted.append)
        for step in run.steps():
            if step == 20:
                assert len(timed) == 1
                go.set()
            if len(timed) > 1:
                run.finish()
    assert counted == list(range(1, run.step + 1))


def test_jobs_run_before_the_checkpoint_of_their_boundary(tmp_path):
    state = {"ran": []}
    with Run(tmp_path, state, save_every_steps=2, keep=None) as run:
        run.every(state["ran"].append, steps=2)
        list(run.steps(5))
    restored = {"ran": None}
    Checkpointer(tmp_path / "checkpoints").restore(restored, step=4)
    assert restored["ran"] == [2, 4]


@pytest.mark.parametrize("owns_loop", [False, True])
def test_a_slow_job_is_left_for_the_resume_when_a_signal_has_come(tmp_path, monkeypatch, owns_loop):
    monkeypatch.setattr(_meetings, "SLOW_NS", 0)
    ran = []

    def train(stop_at):
        with Run(tmp_path, {"count": 0}) as run:
            run.every(lambda step: ran.append((step, run.state["count"])), steps=2)
            for step in range(run.step, 6) if owns_loop else run.steps(6):
                run.state["count"] += 1
                if step == stop_at:
                    signal.raise_signal(signal.SIGTERM)
                if owns_loop:
                    run.end_step()

    with pytest.raises(Preempted):
        train(3)
    assert ran == [(2, 2)]
    train(None)
    assert ran == [(2, 2), (4, 4), (6, 6)]


def test_save_takes_effect_at_the_next_boundary(tmp_path):
    with Run(tmp_path) as run:
        for step in run.steps(9):
            if step == 3:
                run.save()
    assert Checkpointer(tmp_path / "checkpoints").steps() == [4, 9]


def test_saving_by_time_needs_no_job(tmp_path):
    with Run(tmp_path, save_every_secs=0.01, keep=None) as run:
        for _ in run.steps():
            if len(list((tmp_path / "checkpoints").glob("step-*"))) >= 3:
                run.finish()
    assert counts(run)["checkpoint"] >= 4


@pytest.mark.parametrize("logged_in", ["step", "job", "below"])
def test_a_better_value_is_saved_and_the_best_is_kept_across_restarts(tmp_path, logged_in):
    losses = [5, 2, float("nan"), 3, 4, 2, 6, 7]
    for total in (4, 8):
        with Run(tmp_path, keep=1, keep_best=("loss", "min"), save_every_steps=1) as run:
            run.every(lambda step: logged_in == "job" and run.log(loss=losses[step - 1]), steps=1)
            for epoch in run.epochs(total):
                for _ in run.batches([0]):
                    if logged_in == "step":
                        run.log(loss=np.float32(losses[epoch]))
                if logged_in == "below":
                    run.log(loss=losses[epoch])
    checkpointer = Checkpointer(tmp_path / "checkpoints", keep_best=("loss", "min"))
    assert (checkpointer.steps(), checkpointer.best_step()) == ([2, 8], 2)


@pytest.mark.parametrize(("ops", "expected"), [([], ["scoped", "fresh"]), (["export"], ["fresh", "scoped"])])
def test_the_allocator_options_choose_the_jobs_that_reuse_a_buffer(tmp_path, ops, expected):
    state = {"w": np.zeros(1000)}
    with Run(tmp_path, state, allocator=ScopedAllocatorOptions(enable_op=ops)) as run:
        run.every(lambda step: state["w"], steps=1, then=len, name="export")
        list(run.steps(1))
    memory = [records(run, name)[0].memory[0] for name in ("checkpoint", "export")]
    assert [each.allocator_name for each in memory] == expected
    assert memory[0].total_bytes > memory[1].total_bytes == 8000


def test_a_second_loader_in_one_epoch_is_refused():
    with pytest.raises(RuntimeError, match="one pass"), Run() as run:  # noqa: PT012
        for _ in run.epochs(1):
            list(run.batches("ab"))
            list(run.batches("cd"))


def test_passes_without_epochs_are_refused():
    with pytest.raises(RuntimeError, match=r"run\.epochs"), Run() as run:  # noqa: PT012
        for _ in range(2):
            list(run.batches("ab"))


@pytest.mark.parametrize(
    "inner", [lambda run: list(run.steps(9)), lambda run: list(run.epochs(1)), Run.end_step]
)
def test_steps_cannot_be_counted_twice(inner):
    with pytest.raises(RuntimeError, match=r"run\.steps"), Run() as run:  # noqa: PT012
        for _ in run.steps(1):
            inner(run)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: run.every(print), "how often"),
        (lambda run: run.every(print, steps=0), "steps must be 1 or more"),
        (lambda run: run.every(print, seconds=float("nan")), "seconds must be 0 or more"),
        (lambda run: run.every(None, steps=1), "plain functions"),
        (lambda run: run.every(print, steps=1, name="step"), "taken"),
        (lambda run: run.every(print, steps=1, rank=1), "number of ranks"),
        (lambda run: run.steps(1e3), "whole number"),
        (lambda run: run.batches([], group=0), "group must be 1 or more"),
        (lambda run: run.save(), "no directory"),
        (lambda run: Run(None, {"a": 1}), "need a directory"),
        (lambda run: Run("unused", [1]), "must map names"),
        (lambda run: Run("unused", save_every_secs=-1), "save_every_secs must be 0 or more"),
        (lambda run: Run().steps(), "inside `with Run"),
    ],
)
def test_bad_arguments_name_the_cause(call, message):
    with Run() as run, pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call(run)
