"""A state that is whole is saved, whatever else fails. Half a step never is."""

import contextlib
import itertools
import json
import random
import signal
import threading

import numpy as np
import pytest
from tqdm import tqdm

from stepkeeper import Checkpointer, LooperThread, Preempted, Run, _nesting
from stepkeeper.looper import _job


class Failure(Exception):
    pass


def fail():
    raise Failure


def saved(directory):
    """Each checkpoint's step and its counts, which between steps are equal."""
    checkpointer, found = Checkpointer(directory / "checkpoints"), []
    for step in checkpointer.steps():
        checkpointer.restore(state := {"begun": None, "ended": None}, step)
        found.append((step, state["begun"], state["ended"]))
    return found


def ending(directory):
    newest = max(directory.glob("stats/attempt-*/rank-0.json"))
    return tuple(json.loads(newest.read_text())["attempt"]["ending"])


def counting_run(directory, **options):
    return Run(directory, {"begun": 0, "ended": 0}, **options)


def take_step(run, at=None, act=fail):
    run.state["begun"] += 1
    if run.step == at:
        act()
    run.state["ended"] += 1


def passed_on(loop):
    for item in loop:
        try:
            yield item
        finally:
            pass


# The ways in which programs hold a loop. Each calls `body`, and leaves by `break` if that returns true.
def plainly(run, body):
    for _ in run.steps(9):
        if body():
            break


def with_return(run, body):
    for _ in run.steps(9):
        with run.span("step"):
            if body():
                return 1
    return 0


def through_finally(run, body):
    for _ in enumerate(run.batches(range(9))):
        try:
            if body():
                break
        finally:
            run.log(x=1)


def in_epochs(run, body):
    for _ in run.epochs(3):
        for _ in run.batches(range(4)):
            if done := body():
                break
        if done:
            break


def in_a_bar(run, body):
    for _ in tqdm(run.steps(9), disable=True):
        if body():
            break


def in_a_generator(run, body):
    for _ in passed_on(run.steps(9)):
        if body():
            break


def in_a_named_bar(run, body):
    bar = tqdm(run.steps(9), disable=True)
    for _ in bar:
        if body():
            break


def in_a_named_bar_of_enumerate(run, body):
    bar = tqdm(enumerate(run.batches(range(9))), disable=True)
    for _ in bar:
        if body():
            break


def in_an_expression(run, body):
    any(body() for _ in run.steps(9))


def in_a_call(run, body):
    any(map(lambda _: body(), run.steps(9)))  # noqa: C417


HELD_AT_BREAK = [plainly, with_return, through_finally, in_epochs, in_a_bar, in_a_generator]
STYLES = [*HELD_AT_BREAK, in_a_named_bar, in_a_named_bar_of_enumerate, in_an_expression]


@pytest.mark.parametrize("style", STYLES)
def test_an_error_that_is_caught_in_the_block_saves_no_half_step_and_is_no_finish(tmp_path, style):
    with counting_run(tmp_path, save_every_steps=2, keep=1) as run:
        try:
            style(run, lambda: take_step(run, 5))
        except Failure as error:
            run.save()
            del error
    assert (saved(tmp_path), run.step) == ([(4, 4, 4)], 5)
    assert ending(tmp_path)[0] == "error"


@pytest.mark.parametrize("style", [*STYLES, in_a_call])
def test_break_is_no_error(tmp_path, style):
    with counting_run(tmp_path) as run, contextlib.suppress(Failure):
        style(run, lambda: take_step(run) or run.step == 5)
    assert (saved(tmp_path), ending(tmp_path)) == ([(6, 6, 6)], ("finished", ""))


@pytest.mark.parametrize("style", HELD_AT_BREAK)
def test_an_error_after_a_break_leaves_the_state_of_the_break(tmp_path, style):
    with pytest.raises(Failure), counting_run(tmp_path) as run:  # noqa: PT012
        style(run, lambda: take_step(run) or run.step == 5)
        take_step(run, at=6)
    assert saved(tmp_path) == [(6, 6, 6)]


def test_a_loop_that_islice_or_zip_ends_is_no_error(tmp_path):
    with counting_run(tmp_path) as run:
        for _ in itertools.islice(run.steps(), 2):
            take_step(run)
        for _ in zip(range(2), run.steps(), strict=False):
            take_step(run)
        list(map(lambda _: take_step(run), itertools.islice(run.steps(), 2)))  # noqa: C417
    assert (saved(tmp_path), ending(tmp_path)[0]) == ([(6, 6, 6)], "finished")


def test_a_program_that_trains_on_after_an_error_is_saved_again_from_its_next_whole_step(tmp_path):
    with counting_run(tmp_path, save_every_steps=1, keep=None) as run:
        for _ in run.epochs(2):
            with contextlib.suppress(Failure):
                for step in run.steps(3 * run.epoch + 3):
                    run.state["begun"] = step + 1
                    fail() if step == 1 else None
                    run.state["ended"] = step + 1
    assert saved(tmp_path) == [(step, step, step) for step in (1, 3, 4, 5, 6)]
    assert ending(tmp_path)[0] == "finished"


@pytest.mark.parametrize("caught", ["around the loop", "in the step", "around end_step"])
def test_a_second_ctrl_c_that_is_caught_saves_no_half_step(tmp_path, caught):
    def twice():
        with contextlib.suppress(KeyboardInterrupt if caught == "in the step" else ()):
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt), counting_run(tmp_path, save_every_steps=2) as run:  # noqa: PT012, SIM117
        with contextlib.suppress(KeyboardInterrupt):
            for _ in range(9) if caught == "around end_step" else run.steps(9):
                take_step(run, 3, twice)
                run.end_step() if caught == "around end_step" else None
    assert saved(tmp_path) == [(2, 2, 2)]


def train(directory, failing=None, catch=False, cap=None):
    """Fails once in the place `failing`, after changing the state there. Returns all that it did."""

    def work(place):
        state["trail"].append((place, run.step, random.random()))
        if (place, run.step) == failing:
            fail()

    random.seed(0)
    state = {"trail": []}
    with Run(directory, state) as run, contextlib.suppress(Failure if catch else ()):
        run.every(lambda step: work("job"), steps=3)
        for _ in run.epochs(2):
            for batch in run.batches(random.sample(range(5), 5)):
                work(batch)
                if run.step + 1 == cap:
                    break
            work("below")
    return state["trail"]


@pytest.mark.parametrize("catch", [False, True])
@pytest.mark.parametrize(("failing", "cap"), [(("job", 3), None), (("below", 5), None), (("below", 3), 3)])
def test_the_held_snapshot_is_written_when_the_work_after_it_fails(tmp_path, failing, cap, catch):
    with contextlib.suppress(Failure):
        train(tmp_path / "broken", failing, catch, cap)
    assert Checkpointer(tmp_path / "broken/checkpoints").steps() == [failing[1]]
    assert ending(tmp_path / "broken")[0] == "error"
    assert train(tmp_path / "broken", cap=cap) == train(tmp_path / "whole", cap=cap)


class Augmenting:
    """Draws as it opens a pass and for each batch, and fails after doing so."""

    def __init__(self, failing):
        self.failing, self.rng = failing, np.random.default_rng(0)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        offset = random.random()
        fail() if self.failing == (self.epoch, "open") else None
        return (self.load(index, offset) for index in range(8))

    def load(self, index, offset):
        batch = index, offset, random.random(), self.rng.random()
        return fail() if self.failing == (self.epoch, index) else batch


class Cursor:
    """Has a state, and moves on before it reads."""

    def __init__(self, failing):
        self.failing, self.read = failing, []

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.read = state["read"]

    def __iter__(self):
        while True:
            self.read.append(len(self.read))
            yield fail() if self.failing == divmod(self.read[-1], 8) else self.read[-1]
            if len(self.read) % 8 == 0:
                return


def torch_loader(failing, stateful=False):
    torch = pytest.importorskip("torch")
    kind = torch.utils.data.DataLoader
    if stateful:
        kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    calls = itertools.count()

    def collate(items):
        batch = items, torch.rand(1).item()
        return fail() if divmod(next(calls), 8) == failing else batch

    torch.manual_seed(0)
    return kind(range(16), batch_size=2, shuffle=True, collate_fn=collate)


def train_on(directory, loader, group=None):
    random.seed(0)
    with Run(directory, {"seen": []}, save_every_steps=5) as run:
        for _ in run.epochs(2):
            for batch in run.batches(loader, group):
                run.state["seen"].append((batch, random.random()))
    return run.state["seen"]


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize("failing", [(0, 3), (0, 7), (1, 0), (1, 1), (1, 6)])
@pytest.mark.parametrize(
    "make", [Augmenting, Cursor, torch_loader, lambda at: torch_loader(at, stateful=True)]
)
def test_a_loader_that_raises_loses_no_step_and_the_resume_is_exact(tmp_path, make, failing):
    with pytest.raises(Failure):
        train_on(tmp_path / "broken", make(failing))
    assert Checkpointer(tmp_path / "broken/checkpoints").steps()[-1] == 8 * failing[0] + failing[1]
    assert train_on(tmp_path / "broken", make(None)) == train_on(tmp_path / "whole", make(None))


@pytest.mark.parametrize(("failing", "group", "step"), [((1, "open"), None, 8), ((0, 5), 3, 1)])
def test_a_loader_may_raise_as_it_opens_or_inside_a_group(tmp_path, failing, group, step):
    with pytest.raises(Failure):
        train_on(tmp_path / "broken", Augmenting(failing), group)
    assert Checkpointer(tmp_path / "broken/checkpoints").steps()[-1] == step
    resumed = train_on(tmp_path / "broken", Augmenting(None), group)
    assert resumed == train_on(tmp_path / "whole", Augmenting(None), group)


def probe(directory, signal_at=None):
    with counting_run(directory) as inner:
        for _ in inner.steps(5):
            take_step(inner, signal_at, lambda: signal.raise_signal(signal.SIGTERM))


def test_after_a_signal_a_nested_run_saves_and_lets_the_outer_step_end(tmp_path):
    with pytest.raises(Preempted), counting_run(tmp_path / "outer") as run:  # noqa: PT012
        for _ in run.steps(9):
            take_step(run, 3, lambda: probe(tmp_path / "inner", signal_at=1))
    assert (saved(tmp_path / "outer"), saved(tmp_path / "inner")) == ([(4, 4, 4)], [(2, 2, 2), (5, 5, 5)])


def test_a_nested_run_stops_at_once_if_the_outer_holds_a_snapshot(tmp_path):
    with pytest.raises(Preempted), counting_run(tmp_path / "outer") as run:  # noqa: PT012
        run.every(lambda step: probe(tmp_path / "inner", signal_at=1), steps=3)
        for _ in run.steps(9):
            take_step(run)
    assert (saved(tmp_path / "outer"), saved(tmp_path / "inner")) == ([(3, 3, 3)], [(2, 2, 2)])


def test_a_search_is_saved_after_each_long_trial_so_the_next_stops_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(_nesting, "LONG_SECS", 0)
    with pytest.raises(Preempted), counting_run(tmp_path / "search") as run:  # noqa: PT012
        for trial in run.steps(9):
            probe(tmp_path / str(trial), signal_at=1 if trial == 2 else None)
            take_step(run)
    assert (saved(tmp_path / "search")[-1], saved(tmp_path / "2")) == ((2, 2, 2), [(2, 2, 2)])


@pytest.fixture
def never():
    yield (event := threading.Event())
    event.set()


@pytest.mark.parametrize("total", [2, 9])
def test_a_then_that_never_returns_is_named_and_costs_no_step(tmp_path, monkeypatch, caplog, never, total):
    def upload(_):
        while "has held up the run" not in caplog.text or not saved(tmp_path):
            never.wait(0.01)
        signal.raise_signal(signal.SIGTERM)
        never.wait()

    monkeypatch.setattr(_job, "OVERDUE_SECS", 0.01)
    monkeypatch.setattr(_job, "LAST_CALL_SECS", 0.01)
    with pytest.raises(Preempted), counting_run(tmp_path) as run:  # noqa: PT012
        run.every(lambda step: step, steps=2, name="upload", then=upload)
        for _ in run.steps(total):
            take_step(run)
    assert saved(tmp_path) == [(min(total, 4),) * 3]
    assert "job 'upload' has not returned, and is left unfinished" in caplog.text


def test_a_job_that_waited_for_its_then_when_the_signal_came_runs_on_the_resume(tmp_path, monkeypatch, never):
    def attempt(then):
        with counting_run(tmp_path) as run:
            run.every(ran.append, steps=2, then=then)
            for _ in run.steps(6):
                take_step(run, 3 if not never.is_set() else None, lambda: signal.raise_signal(signal.SIGTERM))

    ran = []
    monkeypatch.setattr(_job, "LAST_CALL_SECS", 0.01)
    with pytest.raises(Preempted):
        attempt(lambda _: never.wait())
    never.set()
    attempt(lambda _: None)
    assert ran == [2, 4, 6]


def test_a_loopers_error_that_is_caught_is_not_raised_again_but_the_run_stays_stopped(tmp_path):
    with counting_run(tmp_path) as run:
        with contextlib.suppress(Failure):
            for _ in run.steps(9):
                take_step(run, 2, lambda: LooperThread.loop(run.coord, None, fail).join())
        with pytest.raises(RuntimeError, match="cannot go on after Failure"):
            list(run.steps(9))
    assert saved(tmp_path) == [(3, 3, 3)]
    assert ending(tmp_path) == ("error", "Failure, which the program caught")
