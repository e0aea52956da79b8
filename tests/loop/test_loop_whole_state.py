"""A state that is whole is saved, whatever else fails. Half a step never is."""

import contextlib
import gc
import itertools
import json
import random
import signal
import sys
import threading
import time

import numpy as np
import pytest
from tqdm import tqdm

from stepkeeper import Checkpointer, LooperThread, Preempted, Run
from stepkeeper._data import _fetch_undo
from stepkeeper._loop import _job
from stepkeeper._run import _nesting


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


def in_a_map(run, body):
    for is_done in map(lambda _: body(), run.steps(9)):  # noqa: C417
        if is_done:
            break


def with_an_inner_loop(run, body):
    for _ in run.steps(9):
        for is_done in iter(body, object()):  # noqa: B007
            break
        if is_done:
            break


def as_a_generator(run, body):
    def training():
        for _ in run.steps(9):
            try:
                yield body()
            finally:
                run.log(x=1)

    for is_done in training():
        if is_done:
            break


def in_an_expression(run, body):
    any(body() for _ in run.steps(9))


def in_a_call(run, body):
    any(map(lambda _: body(), run.steps(9)))  # noqa: C417


HELD_AT_BREAK = [plainly, through_finally, in_epochs, in_a_bar, in_a_generator]
HELD_AT_BREAK += [in_a_map, with_an_inner_loop, as_a_generator]
STYLES = [*HELD_AT_BREAK, with_return, in_a_named_bar, in_a_named_bar_of_enumerate, in_an_expression]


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


def test_a_loop_that_ends_with_no_error_costs_no_search_of_the_heap(monkeypatch):
    def take_chunks(run):
        for _ in itertools.islice(run.steps(), 2):
            pass
        list(itertools.islice(run.steps(), 2))

    searches = []
    monkeypatch.setattr(gc, "get_referrers", lambda frame: searches.append(frame) or [])
    with Run() as run:
        take_chunks(run)
    assert (run.step, searches) == (4, [])


def test_a_loop_that_islice_or_zip_ends_is_no_error(tmp_path):
    with counting_run(tmp_path) as run:
        for _ in itertools.islice(run.steps(), 2):
            take_step(run)
        for _ in itertools.islice(passed_on(run.steps()), 2):
            take_step(run)
        for _ in zip(range(2), run.steps(), strict=False):
            take_step(run)
        list(map(lambda _: take_step(run), itertools.islice(run.steps(), 2)))  # noqa: C417
    assert (saved(tmp_path), ending(tmp_path)[0]) == ([(8, 8, 8)], "finished")


@pytest.mark.parametrize("caught", ["in the epoch", "around the epochs"])
def test_an_error_is_not_missed_because_a_variable_keeps_enumerate_alive(tmp_path, caught):
    with counting_run(tmp_path, save_every_steps=2, keep=1) as run:
        try:
            for _ in run.epochs(2):
                bar = tqdm(enumerate(run.batches(range(3))), disable=True)
                try:
                    for _ in bar:
                        take_step(run, 5)
                except Failure:
                    if caught == "in the epoch":
                        continue
                    raise
        except Failure:
            pass
    assert (saved(tmp_path), ending(tmp_path)[0]) == ([(4, 4, 4)], "error")


def test_a_break_from_such_a_loop_is_no_error_where_none_could_have_been_swallowed(tmp_path, caplog):
    with contextlib.suppress(Failure), counting_run(tmp_path) as run:
        try:
            steps = enumerate(run.steps(), run.step)
            for index, _ in steps:
                take_step(run)
                if index == 2:
                    break
        except KeyboardInterrupt:
            pass
        except Failure:
            raise
    assert (saved(tmp_path), ending(tmp_path)[0], caplog.text) == ([(3, 3, 3)], "finished", "")


def stop_early(directory, in_epochs, after_the_loop=lambda: None):
    """Returns the steps that it has taken, and the job's."""
    with Run(directory, {"begun": 0, "ended": 0, "jobs": []}) as run:
        run.every(run.state["jobs"].append, steps=5)
        for _ in run.epochs(4) if in_epochs else [0]:
            for _ in run.batches(range(3)) if in_epochs else run.steps(12):
                take_step(run)
                if run.state["ended"] == 5:
                    break
            if run.state["ended"] == 5:
                break
        after_the_loop()
    return run.state["ended"], run.state["jobs"]


@pytest.mark.parametrize("in_epochs", [False, True])
@pytest.mark.parametrize(
    "mishap", [fail, lambda: signal.raise_signal(signal.SIGTERM)], ids=["error", "signal"]
)
def test_a_resume_from_after_a_break_does_not_train_past_it(tmp_path, in_epochs, mishap):
    for _ in range(2):
        with pytest.raises((Failure, Preempted)):
            stop_early(tmp_path, in_epochs, mishap)
    assert stop_early(tmp_path, in_epochs) == (5, [5])
    assert stop_early(tmp_path, in_epochs) == (12, [5, 10])  # after a clean end, a restart goes on


# Each of these stops early, and then calls `validate`. What follows depends on more than the state.
def with_a_flag(run, validate):
    done = False
    for _ in run.epochs(3):
        for _ in tqdm(run.batches(range(5)), disable=True):
            take_step(run)
            if run.state["ended"] == 3:
                done = True
                break
        validate()
        if done:
            break


def with_a_helper(run, validate):
    def train_one_epoch():
        for _ in run.batches(range(5)):
            take_step(run)
            if run.state["ended"] == 3:
                reasons.append("enough")
                return

    reasons = []
    for _ in run.epochs(3):
        train_one_epoch()
        validate()
        if reasons:
            break


def reading_the_loops_variable(run, validate):
    for step in run.steps(9):
        take_step(run)
        if step == 2:
            break
    validate()
    run.state["last"] = step


def with_an_else(run, validate):
    for _ in run.steps(9):
        take_step(run)
        if run.state["ended"] == 3:
            break
    else:
        run.state["ended"] = "never converged"
    validate()


def with_a_warm_up(run, validate):
    if run.step < 3:
        for _ in run.steps():
            take_step(run)
            if run.state["ended"] == 3:
                break
        validate()
    for _ in run.steps(9):
        take_step(run)


def with_a_second_phase(run, validate):
    for _ in run.epochs(1):
        for _ in run.batches(range(5)):
            take_step(run)
            if run.state["ended"] == 3:
                break
        break
    validate()
    for _ in run.epochs(2):
        for _ in run.batches(range(4)):
            take_step(run)


def changing_the_state_afterwards(run, validate):
    for _ in run.steps(9):
        take_step(run)
        if run.state["ended"] == 3:
            break
    run.state["begun"] *= 10
    validate()


@pytest.mark.parametrize(
    ("program", "mishap"),
    [
        *itertools.product([with_a_flag, with_a_helper, reading_the_loops_variable, with_an_else], [fail]),
        *itertools.product([with_a_warm_up, with_a_second_phase, changing_the_state_afterwards], [fail]),
        (changing_the_state_afterwards, lambda: signal.raise_signal(signal.SIGTERM)),
    ],
)
def test_a_mishap_after_a_break_ends_as_the_unbroken_run_does(tmp_path, program, mishap):
    def train(folder, validate):
        with counting_run(folder, save_every_steps=2) as run:
            program(run, validate)
        return run.step, run.state

    with pytest.raises((Failure, Preempted)):
        train(tmp_path / "broken", mishap)
    assert train(tmp_path / "broken", lambda: None) == train(tmp_path / "whole", lambda: None)


def test_a_break_out_of_the_batches_because_of_a_stop_drops_none_of_them(tmp_path):
    def train(validate):
        with Run(tmp_path, {"seen": []}) as run:
            for _ in run.epochs(1):
                for batch in run.batches(range(5)):
                    run.state["seen"].append(batch)
                    run.request_stop() if batch == 2 else None
                    if run.should_stop() and batch == 2:
                        break
                validate()
        return run.state["seen"]

    with pytest.raises(Failure):
        train(fail)
    assert train(lambda: None) == [0, 1, 2, 3, 4]


def test_a_break_in_order_to_exit_or_because_of_a_stop_does_not_end_the_restart(tmp_path):
    with pytest.raises(SystemExit):
        stop_early(tmp_path / "exit", False, sys.exit)
    assert saved(tmp_path / "exit") == []
    with pytest.raises(Preempted), counting_run(tmp_path) as run:  # noqa: PT012
        for _ in run.steps(9):
            take_step(run, 2, lambda: signal.raise_signal(signal.SIGTERM))
            if run.should_stop():
                break
    with counting_run(tmp_path) as run:
        assert list(run.steps(5)) == [3, 4]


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


def shards(failing=None):
    """Draws only when it opens a shard, long after the first fetches."""
    for shard in range(2):
        order = random.sample(range(8), 8)
        yield from fail() if shard == failing else order


@pytest.mark.parametrize("steps_are_slow", [False, True])
def test_a_loader_that_draws_rarely_resumes_exactly_or_says_why_not(
    tmp_path, monkeypatch, caplog, steps_are_slow
):
    def train(folder, failing=None):
        random.seed(0)
        with Run(folder, {"seen": []}) as run:
            run.state["seen"].extend(run.batches(shards(failing)))
        return run.state["seen"]

    monkeypatch.setattr(_fetch_undo, "AFFORDABLE", 0 if steps_are_slow else 10**12)
    with pytest.raises(Failure):
        train(tmp_path / "broken", failing=1)
    is_exact = train(tmp_path / "broken") == train(tmp_path / "whole")
    assert (is_exact, "may not be bit for bit" in caplog.text) == (steps_are_slow, not steps_are_slow)


def test_a_loaders_error_that_ends_each_pass_costs_no_best(tmp_path):
    with counting_run(tmp_path, keep=1, keep_best=("loss", "min")) as run:
        for epoch in run.epochs(3):
            with contextlib.suppress(Failure):
                for _ in run.batches(shards(failing=1)):
                    take_step(run)
            run.log(loss=abs(epoch - 1))
    assert saved(tmp_path) == [(16, 16, 16), (24, 24, 24)]


def test_an_epoch_that_is_started_over_after_a_caught_error_resumes_at_its_new_place(tmp_path):
    def train(failing, stop_at=None):
        with Run(tmp_path, {"seen": []}) as run:
            for loader in failing, range(6):
                with contextlib.suppress(ZeroDivisionError):
                    for _ in run.epochs(1):
                        for batch in run.batches(loader):
                            run.state["seen"].append(batch)
                            signal.raise_signal(signal.SIGTERM) if run.step == stop_at else None
        return run.state["seen"]

    with pytest.raises(Preempted):
        train((index + 0 // (index - 2) for index in range(6)), stop_at=5)
    assert train(range(6)) == [0, 1, 0, 1, 2, 3, 4, 5]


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


def test_a_nested_run_writes_the_snapshot_that_it_holds_when_the_signal_comes(tmp_path):
    def validate(step):
        signal.raise_signal(signal.SIGTERM)
        while not saved(tmp_path / "inner"):
            time.sleep(0.01)

    def probe_with_a_job():
        with counting_run(tmp_path / "inner") as inner:
            inner.every(validate, steps=2)
            list(inner.steps(3))

    with pytest.raises(Preempted), counting_run(tmp_path) as run:  # noqa: PT012
        for _ in run.steps(9):
            take_step(run, 3, probe_with_a_job)
    assert saved(tmp_path) == [(4, 4, 4)]


def test_a_second_ctrl_c_in_a_nested_run_saves_half_a_step_in_neither(tmp_path):
    def probe_that_catches():
        with counting_run(tmp_path / "inner") as inner, contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
            take_step(inner)
            inner.end_step()
            take_step(inner, 1, lambda: signal.raise_signal(signal.SIGINT))

    with pytest.raises(KeyboardInterrupt), counting_run(tmp_path) as run:  # noqa: PT012
        for _ in run.steps(9):
            take_step(run, 3, probe_that_catches)
    assert (saved(tmp_path), saved(tmp_path / "inner")) == ([], [(1, 1, 1)])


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


def test_a_then_that_is_stuck_in_a_pool_does_not_hang_the_exit(run_program, tmp_path):
    result = run_program("""
        import concurrent.futures, signal, threading
        from stepkeeper import Run
        from stepkeeper.coordinator import _exit
        from stepkeeper._loop import _job
        _job.LAST_CALL_SECS = _exit.EXIT_GRACE_SECS = 0.1
        pool = concurrent.futures.ThreadPoolExecutor()
        with Run("run", {"begun": 0, "ended": 0}) as run:
            run.every(lambda step: 0, steps=1, then=lambda _: pool.submit(threading.Event().wait).result())
            for step in run.steps():
                signal.raise_signal(signal.SIGTERM) if step == 1 else None
    """)
    assert (result.returncode, saved(tmp_path / "run")) == (143, [(2, 0, 0)]), result.stderr


def test_a_join_inside_the_block_leaves_the_signal_to_the_run(tmp_path):
    with pytest.raises(Preempted), counting_run(tmp_path) as run:  # noqa: PT012
        take_step(run)
        run.end_step()
        signal.raise_signal(signal.SIGTERM)
        run.coord.join()
    assert saved(tmp_path) == [(1, 1, 1)]
