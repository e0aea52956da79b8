"""Resumes that depend on more than the state and the training loader."""

import gc
import random
import signal
import threading
import time
import types
import weakref

import pytest

from stepkeeper import Checkpointer, CheckpointError, Preempted, Run, SignatureMismatchError
from stepkeeper._loop import _meetings
from stepkeeper._run._training import Training


def assert_exact(tmp_path, train, stops):
    """`train(directory, stop)` calls `stop(run)` in each step."""
    whole = train(tmp_path / "whole", lambda run: None)
    for step in stops:
        with pytest.raises(Preempted):
            train(tmp_path / str(step), lambda run, step=step: run.step == step and signal.raise_signal(15))
        assert train(tmp_path / str(step), lambda run: None) == whole, step


@pytest.mark.parametrize("draws", ["between loops", "only on a resume", "after seeding again"])
def test_code_above_a_loop_may_draw_on_any_start(tmp_path, draws):
    def train(directory, stop):
        random.seed(0)
        with Run(directory, {"drawn": []}) as run:
            if draws == "after seeding again":
                random.seed(0)
            for total in (3, 6):
                if (draws == "between loops" and total == 6) or (
                    draws == "only on a resume" and run.step in (1, 4)
                ):
                    random.random()
                for _ in run.steps(total):
                    run.state["drawn"].append(random.random())
                    stop(run)
        return run.state["drawn"]

    assert_exact(tmp_path, train, [0, 3])


@pytest.mark.parametrize("kind", ["persistent validation", "shared generator", "enumerated"])
@pytest.mark.filterwarnings("ignore")
def test_loaders_that_the_run_is_not_shown_resume_exactly(tmp_path, kind):
    torch = pytest.importorskip("torch")

    def train(directory, stop):
        gc.collect()
        torch.manual_seed(0)
        persistent = kind == "persistent validation"
        generator = None if persistent else torch.Generator().manual_seed(1)
        loader = torch.utils.data.DataLoader(range(8), 2, shuffle=True, generator=generator)
        validation = torch.utils.data.DataLoader(
            range(2), generator=generator, num_workers=int(persistent), persistent_workers=persistent
        )
        with Run(directory, {"seen": []}) as run:
            run.every(lambda step: list(validation), steps=3)
            for _ in run.epochs(3):
                list(validation)
                for batch in run.batches(enumerate(loader) if kind == "enumerated" else loader):
                    run.state["seen"].append((str(batch), torch.rand(()).item()))
                    stop(run)
                list(validation)
                stop(run)
        return run.state["seen"]

    assert_exact(tmp_path, train, [4, 6])


@pytest.mark.parametrize("in_place", [False, True])
def test_a_resume_says_so_when_the_batches_are_not_the_same(tmp_path, caplog, in_place):
    for stop_at in (25, None):
        random.seed(0)
        data = list(range(20))
        with Run(tmp_path) as run:
            for _ in run.epochs(2):
                order = data if in_place else data.copy()
                random.shuffle(order)
                for _ in run.batches(order):
                    if run.step == stop_at:
                        run.request_stop()
    assert ("not bit for bit" in caplog.text) == in_place


def test_jobs_keep_their_order_when_a_slow_one_is_left_for_the_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(_meetings, "SLOW_NS", 10**8)

    def train(directory, stop):
        with Run(directory, {"ran": []}) as run:
            run.every(lambda step: (time.sleep(0.11), run.state["ran"].append(("validate", step))), steps=2)
            run.every(lambda step: run.state["ran"].append(("schedule", step)), steps=2)
            for _ in run.steps(4):
                stop(run)
        return run.state["ran"]

    assert_exact(tmp_path, train, [3])


def test_a_name_that_is_added_during_training_comes_back(tmp_path):
    def train(directory, stop):
        with Run(directory) as run:
            for step in run.steps(6):
                run.state["sum"] = run.state.get("sum", 0) + step
                stop(run)
        return run.state["sum"]

    assert_exact(tmp_path, train, [3])


def test_an_object_that_is_added_during_training_is_not_dropped_in_silence(tmp_path):
    with Run(tmp_path) as run:
        run.state["late"] = random.Random()
        list(run.steps(1))
    with pytest.raises(SignatureMismatchError, match=r"state\['late'\]"), Run(tmp_path):
        pytest.fail("entered")


def test_an_error_after_the_loop_does_not_replace_the_last_checkpoint(tmp_path):
    with pytest.raises(OSError, match="upload"), Run(tmp_path, {"weight": 10}) as run:  # noqa: PT012
        list(run.steps(1))
        run.state["weight"] = "exported"
        run.coord.request_stop(OSError("upload failed"))
    Checkpointer(tmp_path / "checkpoints").restore(state := {"weight": None})
    assert state == {"weight": 10}


def test_a_slow_save_in_an_earlier_attempt_does_not_keep_the_next_from_training(tmp_path, monkeypatch):
    monkeypatch.setattr(Training, "save_secs", lambda self: 1000)
    with Run(tmp_path, time_limit_secs=100) as run:
        threading.Event().wait(0.2)
        assert list(run.steps(2)) == [0, 1]


def test_a_run_that_has_ended_does_not_keep_the_state_or_the_jobs_alive(tmp_path):
    def train():
        model, data = random.Random(), random.Random()
        with Run(tmp_path, {"model": stateful(model)}) as run:
            run.every(lambda step: data.random(), steps=1)
            list(run.steps(2))
        return weakref.ref(model), weakref.ref(data)

    def stateful(owner):
        return types.SimpleNamespace(state_dict=lambda: {"id": id(owner)}, load_state_dict=print)

    gc.disable()
    try:
        assert [reference() for reference in train()] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("make", [Run, Checkpointer])
def test_an_unknown_url_is_refused_and_not_made_into_a_local_folder(make):
    with pytest.raises(ValueError, match="cannot be kept at hdfs://"):
        make("hdfs://cluster/run")


def test_the_checkpoints_folder_is_not_taken_for_a_new_run(tmp_path):
    with Run(tmp_path) as run:
        list(run.steps(1))
    with pytest.raises(CheckpointError, match="the folder above it"), Run(tmp_path / "checkpoints"):
        pytest.fail("entered")


def test_a_rewind_says_what_it_set_aside(tmp_path, caplog):
    for resume in (True, 1):
        with Run(tmp_path, save_every_steps=1, resume=resume) as run:
            list(run.steps(3))
    assert "rewound to step 1 and set steps [2, 3] aside" in caplog.text


def test_an_epoch_with_no_inner_loop_is_one_step(tmp_path):
    with Run(tmp_path, {"weight": 0}, keep=1, keep_best=("loss", "min")) as run:
        for _ in run.epochs(6):
            run.state["weight"] += 1
            run.log(loss=abs(run.state["weight"] - 3))
    checkpointer = Checkpointer(tmp_path / "checkpoints")
    checkpointer.restore(best := {"weight": None}, step=3)
    assert (run.step, checkpointer.steps(), best) == (6, [3, 6], {"weight": 3})
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 6


def test_end_step_is_refused_in_an_epoch_that_it_could_not_resume():
    with pytest.raises(RuntimeError, match="none of the three"), Run() as run:  # noqa: PT012
        for _ in run.epochs(1):
            run.end_step()


def test_opening_a_loader_counts_as_waiting_for_data():
    class SlowToOpen:
        def __iter__(self):
            time.sleep(0.05)
            return iter("ab")

    with Run() as run:
        list(run.batches(SlowToOpen()))
    (data,) = (row for row in run.stats.summary() if row.name == "data")
    assert (data.count, data.total_secs >= 0.05) == (2, True)
