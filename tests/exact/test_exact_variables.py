"""The variables of a loop: saved unasked, followed by the state, carried on request, or named."""

import collections
import contextlib
import functools
import importlib
import itertools
import operator
import os
import queue
import random
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest
from exact_support import Warnings, assert_exact, through_stops, warning_of
from hypothesis import given, settings
from hypothesis import strategies as st
from memory_support import folder_in_memory
from tqdm import tqdm

from stepkeeper import Checkpointer, Pickled, Run, UnstorableError
from stepkeeper._loop._exact import _epoch_start, _roles


def test_arrays_in_variables_are_saved_unasked_however_they_are_changed(tmp_path):
    def decay(values):
        values *= 0.5

    def train(directory):
        np.random.seed(0)
        rebound, in_place, by_helper, tree = np.zeros(2), np.zeros(8), np.ones(2), {"w": [np.ones(2)]}
        later, through_alias = None, [np.ones(2)]
        with Run(directory) as run:
            for step in run.steps(8):
                rebound = rebound + np.random.rand(2)
                in_place[step] = in_place.sum() + 1
                decay(by_helper)
                tree = {"w": [tree["w"][0] * 2]}
                later = rebound if later is None else later + rebound
                for each in through_alias:
                    each += 1
        return [each.tolist() for each in (rebound, in_place, by_helper, tree["w"][0], later, *through_alias)]

    assert_exact(tmp_path, train)


def test_a_variable_that_shares_its_first_value_with_another_does_not_overwrite_it(tmp_path):
    def train(directory):
        weights = anchor = np.ones(2)
        with Run(directory, {"weights": weights}) as run:
            for _ in run.steps(6):
                weights = weights * 2 + anchor
        return weights.tolist(), anchor.tolist()

    assert assert_exact(tmp_path, train) == ([127, 127], [1, 1])


def test_the_state_follows_a_listed_variable_also_to_another_shape(tmp_path):
    def train(directory):
        best, seen = 100.0, np.zeros(0)
        with Run(directory, {"best": best, "seen": seen}) as run:
            for step in run.steps(6):
                best, seen = min(best, 10.0 - step), np.append(seen, step)
        return best, seen.tolist()

    assert_exact(tmp_path, train)
    Checkpointer(tmp_path / "unbroken" / "checkpoints").restore(saved := {"best": None, "seen": None})
    assert (saved["best"], len(saved["seen"])) == (5.0, 6)


def test_an_entry_that_the_loop_assigns_does_not_follow_a_variable_of_its_name(tmp_path):
    def train(directory):
        loss = 0
        state = {"loss": loss}
        with Run(directory, state) as run:
            for _ in run.epochs(2):
                for batch in run.batches(range(3)):
                    loss = batch + 7
                state["loss"] += loss
        return state["loss"]

    assert assert_exact(tmp_path, train) == 18


def test_a_variable_that_is_copied_to_and_from_the_state_is_neither_named_nor_stored_twice(tmp_path):
    def train(directory):
        state = {"count": 0, "weights": np.zeros(10_000)}
        with Run(directory, state) as run:
            count, weights = state["count"], state["weights"]
            for _ in run.steps(6):
                count, weights = count + 1, weights + 1
                state.update(count=count, weights=weights)
        return count, weights.sum()

    assert assert_exact(tmp_path, train) == (6, 60_000)
    shapes = [
        info.tensor_shape.dim[0].size
        for info in Checkpointer(tmp_path / "unbroken/checkpoints").signature().values()
    ]
    assert shapes.count(10_000) == 1


def test_a_total_that_is_reset_in_each_epoch_of_a_helper_can_be_carried(tmp_path):
    def one_epoch(run):
        total = 0
        run.carry("total")
        for batch in run.batches(range(1, 4)):
            total += batch
        return total

    def train(directory):
        with Run(directory, {"totals": []}) as run:
            for _ in run.epochs(3):
                run.state["totals"].append(one_epoch(run))
        return run.state["totals"]

    assert assert_exact(tmp_path, train) == [6, 6, 6]


def test_variables_outlast_one_loop_into_the_next(tmp_path):
    def train(directory):
        weights, scale = np.ones(1), 1
        with Run(directory) as run:
            run.carry("scale")
            for _ in run.steps(3):
                weights, scale = weights + scale, scale + 1
            teacher = weights * 0 + 5
            for _ in run.steps(7):
                weights, scale = weights * scale + teacher, scale + 1
        return weights.tolist(), scale

    assert_exact(tmp_path, train)


def test_the_attributes_of_an_object_are_carried_with_it(tmp_path):
    def train(directory):
        meter = Meter()
        with Run(directory) as run:
            run.carry("meter")
            for step in run.steps(6):
                meter.update(step)
        return vars(meter)

    assert assert_exact(tmp_path, train) == {"total": 15, "count": 6}


def test_a_number_is_named_early_and_not_restored(tmp_path):
    def train(directory):
        best, started, rng, seen = 0, time.time(), random.Random(0), []
        with Run(directory) as run:
            run.ignore("said")
            for epoch in run.epochs(2):
                for _ in run.batches(range(100)):
                    seen.append(len(said))
                best = max(best, epoch + rng.random())
                print(time.time() - started)
                started = time.time()
        return seen

    with Warnings() as said:
        seen = train(tmp_path)
    assert (seen[:5], len(said)) == ([0, 0, 0, 1, 1], 1)
    assert 'run.carry("seen", "best")' in said[0]
    assert 'run.ignore("started")' in said[0]
    assert '"rng": rng,' in said[0]


def test_a_resume_repeats_what_was_named_and_takes_it_once_it_is_in_the_state(tmp_path, caplog):
    rng = random.Random(0)
    with Run(tmp_path) as run:
        for _ in run.steps(2):
            rng.random()
    with Run(tmp_path, {"rng": rng}) as run:
        assert list(run.steps(3)) == [2]
    assert "but not exactly: the checkpoint does not account for rng" in caplog.text


def test_a_change_that_the_source_does_not_show_is_named_when_it_comes(tmp_path):
    def train(directory):
        settings = {"rate": 1.0}
        halve = settings.update
        with Run(directory) as run:
            for step in run.steps(100):
                if step == 40:
                    halve(rate=settings["rate"] / 2)

    assert 'run.carry("settings")' in warning_of(train, tmp_path)


def test_what_is_ignored_is_neither_named_nor_saved(tmp_path):
    def train(directory):
        calls, scratch = 0, np.zeros(1)
        with Run(directory) as run:
            run.ignore("calls", "scratch")
            for _ in run.steps(4):
                calls, scratch = calls + 1, scratch + 1
        return calls, scratch.item()

    with Warnings() as said:
        assert through_stops(lambda: train(tmp_path), every=3) == (1, 1)
    assert said == []


def test_a_right_program_hears_nothing(tmp_path):
    def train(directory):
        table, scratch, config = np.arange(4), [], types.SimpleNamespace(scale=2)
        with Run(directory, {"sum": 0}) as run, open(directory / "log", "a") as file:
            for epoch in run.epochs(2):
                bar = tqdm(run.batches(range(4)), disable=True)
                for _, batch in enumerate(bar):
                    started = time.perf_counter()
                    scratch.clear()
                    scratch.append(batch)
                    if batch % 2:
                        extra = table[batch]
                    if batch % 2:
                        run.state["sum"] += int(extra) * config.scale
                    try:
                        ratio = epoch / batch
                    except ZeroDivisionError:
                        continue
                    bar.set_description(f"{ratio}")
                    print(time.perf_counter() - started, [each for each in scratch], file=file)  # noqa: C416
        return run.state["sum"]

    assert assert_exact(tmp_path, train) == 16


def test_a_variable_that_is_worked_out_from_an_entry_of_its_name_does_not_overwrite_it(tmp_path):
    def train(directory):
        rate, noise = 1.0, np.ones(1)
        with Run(directory, {"rate": rate, "fixed noise": noise, "sum": 0}) as run:
            for step in run.steps(6):
                rate, noise = run.state["rate"] / 2, np.full(1, step)
                run.state["sum"] += rate
        return run.state["sum"], run.state["fixed noise"].tolist()

    assert assert_exact(tmp_path, train) == (3, [1])


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_variable_that_a_function_trains_for_an_epoch_and_returns_is_followed_in_both(tmp_path, is_listed):
    def train_epoch(run, weights):
        for batch in run.batches(range(3)):
            weights = weights * 2 + batch
        return weights

    def plainly(directory):
        weights = np.zeros(1)
        with Run(directory, {"weights": weights} if is_listed else {}) as run:
            for _ in run.epochs(3):
                weights = train_epoch(run, weights)
        return weights.item(), run.state.get("weights", weights).item()

    def averaging(directory):
        weights = np.zeros(1)
        with Run(directory, {"weights": weights} if is_listed else {}) as run:
            for _ in run.epochs(3):
                trained = train_epoch(run, weights)
                weights = (weights + trained) / 2
        return weights.item()

    assert assert_exact(tmp_path / "plainly", plainly) == (292, 292)
    assert_exact(tmp_path / "averaging", averaging)


@pytest.mark.parametrize("is_guarded", [False, True])
def test_code_that_would_overwrite_the_restored_arrays_is_named(tmp_path, is_guarded):
    def careless(directory):
        with Run(directory, {"weights": (weights := np.zeros(2))}) as run:
            weights[:] = 1
            for _ in run.steps(6):
                weights *= 2

    def guarded(directory):
        with Run(directory, {"weights": (weights := np.zeros(2))}) as run:
            if run.step == 0:
                weights[:] = 1
            for _ in run.steps(6):
                weights *= 2
        return weights.tolist()

    if is_guarded:
        assert_exact(tmp_path, guarded)
    else:
        assert "weights at the block's start: written to" in warning_of(careless, tmp_path)


def test_what_a_function_keeps_in_itself_is_saved_or_named(tmp_path):
    def count(calls=[]):  # noqa: B006
        calls.append(None)
        count.total = getattr(count, "total", 0) + 1

    def train(directory):
        with Run(directory) as run:
            for _ in run.steps(4):
                count()

    assert "calls at" in warning_of(train, tmp_path)
    del count.total
    train(tmp_path)
    assert count.total == 4


def test_the_code_between_two_loops_changes_the_state_once(tmp_path):
    def train(directory):
        with Run(directory, {"rate": 1.0, "sum": 0}) as run:
            for total in (3, 6, 9):
                for _ in run.steps(total):
                    run.state["sum"] += run.state["rate"]
                if total < 9:
                    run.state["rate"] /= 2
        return run.state["sum"]

    assert assert_exact(tmp_path, train) == 5.25


def test_what_the_loop_sets_for_code_that_is_not_followed_comes_back(tmp_path):
    def train(directory):
        scale, pool = 1, threading.Thread()
        weigh = functools.partial(operator.call, lambda: scale * pool.size)
        pool.size = 1
        with Run(directory, {"sum": 0}) as run:
            for step in run.steps(6):
                run.state["sum"] += weigh()
                if step == 1:
                    scale, pool.size = 2, 3
        return run.state["sum"]

    assert assert_exact(tmp_path, train) == 26


def test_variables_are_found_after_their_function_is_renamed_and_missed_if_they_are_gone(tmp_path, caplog):
    def first_name(total):
        weights, hidden, gone = np.zeros((3, 1))
        with Run(tmp_path, {"weights": weights}) as run:
            for _ in run.steps(total):
                weights, hidden, gone = weights + 1, hidden + 1, gone + 1

    def second_name(total):
        weights, hidden = np.zeros((2, 1))
        with Run(tmp_path, {"weights": weights}) as run:
            for _ in run.steps(total):
                weights, hidden = weights + 1, hidden + 1
        return weights.item(), hidden.item()

    first_name(3)
    assert second_name(5) == (5, 5)
    assert "the loop no longer has the saved variables ['gone']" in caplog.text


def test_what_is_copied_or_counted_before_a_loop_comes_back_as_it_was(tmp_path, monkeypatch):
    monkeypatch.setattr(_epoch_start, "MOST_BYTES", 0)

    def one_epoch(run, weights, teacher):
        anchor, rate = weights * 2, 0.9**run.step
        for _ in run.batches(range(3)):
            weights += rate * (anchor + teacher)

    def train(directory):
        weights = np.ones(100)
        with Run(directory, {"weights": weights}) as run:
            teacher = weights.copy()
            for _ in run.epochs(2):
                one_epoch(run, weights, teacher)
        return weights.tolist()

    assert_exact(tmp_path, train, strides=[1])


class Meters:
    def __init__(self):
        self.by_name = collections.defaultdict(Meter)

    def each(self, batches):
        for at, batch in enumerate(batches):
            yield batch
            print(at, "of", len(batches))


class Meter:
    def __init__(self):
        self.total = self.count = 0

    def update(self, value):
        self.total, self.count = self.total + value, self.count + 1


@pytest.mark.parametrize("is_pasted", [False, True])
def test_the_meters_of_an_epoch_are_named_with_lines_that_work(tmp_path, is_pasted):
    def one_epoch(run):
        losses, meters = Meter(), Meters()
        shown = [losses]
        if is_pasted:
            run.carry("losses")
            kept_by_name = Pickled(meters.by_name)  # noqa: F841
            run.carry("kept_by_name")
        for batch in meters.each(run.batches(range(4))):
            losses.update(batch)
            meters.by_name["loss"].update(batch)
            print(shown)
        return vars(losses), vars(meters.by_name["loss"])

    def train(directory):
        with Run(directory, {"results": []}) as run:
            for _ in run.epochs(2):
                run.state["results"].append(one_epoch(run))
        return run.state["results"]

    if is_pasted:
        assert_exact(tmp_path, train)
    else:
        pasted = [line.strip() for line in warning_of(train, tmp_path).splitlines() if "run.carry" in line]
        assert pasted == [
            'run.carry("losses")',
            'kept_by_name = Pickled(meters.by_name); run.carry("kept_by_name")',
        ]


def test_what_callbacks_jobs_and_late_objects_keep_is_named(tmp_path):
    class Trainer:
        def fit(self, run, callbacks):
            for _ in run.steps(4):
                if not hasattr(self, "meters"):
                    self.meters = Meters()
                self.meters.by_name["steps"].update(1)
                for callback in callbacks.get("step", []):
                    callback()

    class Decay:
        rate = 1.0

        def __call__(self, step):
            self.rate /= 2

    def train(directory):
        calls, decay = 0, Decay()

        def count():
            nonlocal calls
            calls += 1

        with Run(directory) as run:
            run.every(decay, steps=100)
            Trainer().fit(run, {"step": [count]})

    said = warning_of(train, tmp_path)
    assert [name for name in ("calls", "self.meters", ".rate") if name not in said] == []


def test_the_lines_to_paste_work_for_variables_of_other_modules_and_of_callers(tmp_path, monkeypatch):
    (tmp_path / "schedule.py").write_text("rate = 1.0\ndef decay():\n    global rate\n    rate /= 2\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "schedule", raising=False)
    schedule = importlib.import_module("schedule")

    def fit(run, callback, rng, pasted):
        run.carry(*pasted)
        for _ in run.steps(6):
            schedule.decay()
            callback(rng.random())

    def train(directory, pasted=()):
        total, schedule.rate = 0, 1.0

        def add(value):
            nonlocal total
            total += value * schedule.rate

        with Run(directory) as run:
            fit(run, add, random.Random(0), pasted)
        return total

    assert 'run.carry("rate", "rng", "total")' in warning_of(train, tmp_path / "as written")
    assert_exact(tmp_path, functools.partial(train, pasted=["rate", "rng", "total"]))


def test_what_each_pass_leaves_as_it_found_it_is_not_named(tmp_path):
    def train(directory):
        predictions, row = [], {}
        with Run(directory, {"sum": 0}) as run:
            for step in run.steps(6):
                predictions.append(step)
                run.state["sum"] += sum(predictions)
                predictions = []
                row["step"] = step
                print(row)
        return run.state["sum"]

    assert_exact(tmp_path, train)


@pytest.mark.parametrize("wrap", [functools.partial(tqdm, disable=True), functools.partial(map, str)])
def test_variables_of_a_function_that_returns_from_a_loop_in_a_variable_are_saved_or_named(tmp_path, wrap):
    def take_steps(run):
        hidden, steps = np.zeros(1), wrap(run.steps())
        for _ in steps:
            hidden = hidden + 1
            if run.step % 5 == 4:
                break
        return hidden.item()

    with Warnings() as said:
        for _ in range(2):
            with Run(tmp_path) as run:
                result = take_steps(run)
    assert (result == 10) != any("hidden at" in each for each in said)


def test_a_loop_of_ones_own_around_end_step_is_read_too(tmp_path):
    def train(directory):
        hidden = np.zeros(1)
        with Run(directory) as run:
            while run.step < 5:
                hidden = hidden + 1
                run.end_step()

    assert 'run.carry("hidden")' in warning_of(train, tmp_path)


def look_ahead(batches):
    last = None
    for batch in batches:
        if last is not None:
            yield last
        last = batch


def counted(run):
    for at, _ in enumerate(run.batches(range(4))):
        print(at)


def counted_in_a_helper(run):
    def use(batches):
        for at, _ in batches:
            print(at)

    use(tqdm(enumerate(run.batches(range(4))), disable=True))


def zipped(run):
    for _ in zip(run.batches(range(4)), "abcd", strict=True):
        pass


def capped(run):
    for _ in itertools.islice(run.batches(range(4)), 2):
        pass


def prefetched(run):
    for _ in look_ahead(run.batches(range(4))):
        pass


def listed(run):
    for _ in list(run.batches(range(4))):
        pass


def pulled_twice(run):
    batches = run.batches(range(4))
    for _ in batches:
        next(batches)


def swapped(run):
    activation = abs
    for step in run.steps(4):
        activation(step)
        if step == 1:
            activation = round


def pulled(run):
    batches = iter(range(4))
    for _ in run.steps(4):
        next(batches)


@pytest.mark.parametrize(
    ("loop", "advice"),
    [
        (counted, "enumerate(run.batches(range(4)), run.batch)"),
        (counted_in_a_helper, "enumerate(run.batches(range(4)), run.batch)"),
        (zipped, "run.batches(zip("),
        (capped, "limit=n"),
        (prefetched, "any wrapper goes inside"),
        (listed, "any wrapper goes inside"),
        (pulled_twice, "group=2"),
        (swapped, "Choose it anew"),
        (pulled, "an iterator, which a resume would start over"),
    ],
)
def test_a_wrapper_that_a_resume_would_mislead_is_named(tmp_path, loop, advice):
    def train(directory):
        with Run(directory) as run:
            loop(run)

    assert advice in warning_of(train, tmp_path)


@pytest.mark.parametrize("group", [None, 2])
def test_run_batch_counts_the_finished_batches_of_the_epoch(tmp_path, group):
    def train(directory):
        with Run(directory, {"seen": []}) as run:
            for _ in run.epochs(2):
                for at, _ in enumerate(run.batches(range(9), group, limit=5), run.batch // (group or 1)):
                    run.state["seen"].append((at, run.batch))
                run.state["seen"].append(run.batch)
        return run.state["seen"]

    assert assert_exact(tmp_path, train) == 2 * [*enumerate(range(0, 5, group or 1)), 5]


@pytest.mark.parametrize("most_bytes", [_epoch_start.MOST_BYTES, 0])
def test_the_code_above_the_batch_loop_sees_the_epochs_start_and_acts_once(tmp_path, monkeypatch, most_bytes):
    monkeypatch.setattr(_epoch_start, "MOST_BYTES", most_bytes)

    def train(directory):
        state = {"weights": np.ones(100), "rate": 1.0, "epochs": []}
        with Run(directory, state) as run:
            for epoch in run.epochs(3):
                state["rate"] /= 2
                state["epochs"].append(epoch)
                state["weights"] *= 0.9
                before = state["weights"].copy()
                for batch in run.batches(range(3)):
                    state["weights"] += state["rate"] * (batch + before)
        return state["weights"].tolist(), state["epochs"]

    assert_exact(tmp_path, train)


def test_the_cells_of_a_notebook_are_read(run_program):
    pytest.importorskip("IPython")
    source = """
        import sys
        from IPython import InteractiveShell
        shell = InteractiveShell.instance()
        shell.run_cell("import numpy as np, stepkeeper\\nhidden, count = np.zeros(1), 0", store_history=True)
        shell.run_cell("def step():\\n    global count\\n    count += 1", store_history=True)
        loop = f"%time 1\\nwith stepkeeper.Run('run') as run:\\n    for _ in run.steps({sys.argv[1]}):\\n"
        shell.run_cell(loop + "        hidden = hidden + 1\\n        step()").raise_error()
        print(shell.user_ns["hidden"])
    """
    first, second = (
        run_program(source, total, env=os.environ | {"IPYTHONDIR": "ipython"}) for total in (3, 5)
    )
    assert 'run.carry("count")' in first.stderr
    assert second.stdout.endswith("[5.]\n")


def test_a_loop_with_no_source_goes_on_and_says_so(tmp_path):
    source = "with Run(directory) as run:\n  run.carry('n')\n  for _ in run.steps(total): n += 1"
    with Warnings() as said:
        exec(source, {"Run": Run, "directory": tmp_path, "n": 0, "total": 2})
    exec(source, variables := {"Run": Run, "directory": tmp_path, "n": 0, "total": 5})
    assert variables["n"] == 5
    assert "neither saved nor checked, since the source of <string>:3 cannot be read" in said[0]


def test_a_failure_to_read_the_loop_does_not_end_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(_roles.Roles, "read", lambda *args, **kwargs: 1 / 0)

    def train(directory):
        with Run(directory) as run:
            for _ in run.steps(2):
                pass

    assert "reading it failed with ZeroDivisionError" in warning_of(train, tmp_path)


def test_carry_refuses_at_once_what_it_cannot_do(tmp_path):
    lock = threading.Lock()  # noqa: F841
    with Run(tmp_path) as run:
        with pytest.raises(NameError, match="no such variable"):
            run.carry("missing")
        with pytest.raises(TypeError, match="takes the names of variables"):
            run.carry(0.1)
        with pytest.raises(UnstorableError, match=r"the variable lock cannot be stored.*Pickled"):
            run.carry("lock")


def test_reading_the_loop_keeps_no_old_value_alive(tmp_path):
    weights, temporary = np.zeros(1), np.zeros(1)
    references = [weakref.ref(weights), weakref.ref(temporary)]
    with Run(tmp_path, {"weights": weights}, save_every_steps=1) as run:
        for _ in run.steps(2):
            weights, temporary = weights + 1, None
            alive = [each() is not None for each in references]
    assert alive == [False, False]


def test_a_loop_that_another_thread_pulls_is_refused_on_the_training_thread_too(tmp_path):
    def fill(batches, ready):
        with contextlib.suppress(RuntimeError):
            for batch in batches:
                ready.put(batch)
        ready.put(None)

    with pytest.raises(RuntimeError, match=r"run.batches\(prefetch"), Run(tmp_path) as run:  # noqa: PT012
        threading.Thread(target=fill, args=(run.batches(range(9)), ready := queue.Queue())).start()
        assert list(iter(ready.get, None)) == []


NAMES = st.sampled_from("abc")
STATEMENTS = st.recursive(
    st.builds("{} = {} * 2 % 101 + step".format, NAMES, NAMES | st.just("np.ones(1)")).map(
        lambda line: [line]
    )
    | st.builds("total += {}".format, NAMES).map(lambda line: [line]),
    lambda inner: st.builds(
        lambda head, body, other: [
            head,
            *(f"    {line}" for line in body),
            "else:",
            *(f"    {line}" for line in other),
        ],
        st.sampled_from(["if run.step % 2:", "if run.step % 3 == 1:"]),
        inner,
        inner | st.just(["pass"]),
    ),
    max_leaves=3,
)
BLOCKS = st.lists(STATEMENTS, max_size=2).map(lambda blocks: [line for block in blocks for line in block])


@settings(max_examples=20)
@given(BLOCKS, BLOCKS, BLOCKS)
def test_any_assignments_of_arrays_above_in_and_below_the_batch_loop_resume_exactly(above, inside, below):
    lines = [
        "a, b, c, total = np.ones((4, 1))",
        "with Run(directory) as run:",
        "    for step in run.epochs(2):",
        *(f"        {line}".replace("run.step", "run.epoch") for line in above),
        "        for step in run.batches(range(3)):",
        *(f"            {line}" for line in inside or ["pass"]),
        *(f"        {line}" for line in below),
    ]

    def train(directory):
        exec(code, variables := {"__name__": "__main__", "np": np, "Run": Run, "directory": directory})
        return variables["result"]

    with folder_in_memory() as folder:
        (script := folder / "train.py").write_text("\n".join([*lines, "result = total.tolist()"]))
        code = compile(script.read_text(), str(script), "exec")
        assert_exact(folder, train, strides=[2])
