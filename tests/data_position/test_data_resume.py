"""A run that is stopped at any step ends on the bits of one that is not."""

import itertools
import random
import signal

import numpy as np
import pytest

from stepkeeper import Checkpointer, CheckpointError, Preempted, Run, UnstorableError

EPOCHS, BATCHES = 3, 4
STEPS = EPOCHS * BATCHES


def draw(state, label, value=0):
    """Fold every random stream into the state, so that any difference in order or count shows."""
    state["trail"].append((label, value, random.random(), np.random.rand(), state["rng"].random()))


class OwnGenerator:
    def __init__(self, seed=5):
        self.rng = random.Random(seed)

    def __iter__(self):
        return iter(self.rng.sample(range(100), BATCHES))


class GlobalShuffle:
    def __iter__(self):
        for item in np.random.permutation(BATCHES):
            yield int(item), random.random()


class BySetEpoch:
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(100), BATCHES))


class WithStateDict:
    """Like a streaming dataset: restored at its end, it first reports that end."""

    def __init__(self):
        self.passes = self.at = self.loaded = 0

    def state_dict(self):
        return {"passes": self.passes, "at": self.at}

    def load_state_dict(self, state):
        vars(self).update(state)

    def __iter__(self):
        while self.at < BATCHES:
            self.at += 1
            self.loaded += 1
            yield self.passes, self.at
        self.passes, self.at = self.passes + 1, 0


def once(make):
    def prepare(state):
        loader = make()
        return lambda epoch: loader

    return prepare


LOADERS = {
    "list": once(lambda: list(range(BATCHES))),
    "own generator": once(OwnGenerator),
    "global generators": once(GlobalShuffle),
    "set_epoch": once(BySetEpoch),
    "state_dict": once(WithStateDict),
    "remade each epoch": lambda state: lambda epoch: OwnGenerator(seed=epoch),
    "shuffled above the loop": lambda state: lambda epoch: iter(state["rng"].permutation(BATCHES).tolist()),
}


def train(directory, prepare, stop=lambda run, place: None, seed=lambda: None, **options):
    random.seed(0), np.random.seed(0), seed()
    state = {"trail": [], "rng": np.random.default_rng(0)}
    group = options.pop("group", None)
    with Run(directory, state, progress=False, **options) as run:
        split = random.random()
        loader_for = prepare(state)
        run.every(lambda step: (draw(state, "by steps", step), stop(run, ("job", step))), steps=3)
        run.every(lambda step: draw(state, "by epochs", step), epochs=2)
        for epoch in run.epochs(EPOCHS):
            above = np.random.rand()
            for batch in run.batches(loader_for(epoch), group):
                draw(state, "step", (str(batch), split, above))
                stop(run, ("step", run.step))
            draw(state, "below", epoch)
            stop(run, ("below", epoch))
    return state["trail"]


PLACES = [
    *(("step", n) for n in range(STEPS)),
    ("job", 3),
    ("job", 12),
    *(("below", n) for n in range(EPOCHS)),
]


def preempt(run):
    signal.raise_signal(signal.SIGTERM)


def at(wanted, act):
    return lambda run, place: act(run) if place == wanted else None


def stopped_then_resumed(directory, prepare, place, **options):
    with pytest.raises(Preempted):
        train(directory, prepare, at(place, preempt), **options)
    return train(directory, prepare, **options)


@pytest.mark.parametrize("loader", LOADERS)
def test_a_preemption_anywhere_changes_nothing(tmp_path, loader):
    whole = train(tmp_path / "whole", LOADERS[loader])
    assert sum(entry[0] == "step" for entry in whole) == STEPS
    for number, place in enumerate(PLACES):
        assert stopped_then_resumed(tmp_path / str(number), LOADERS[loader], place) == whole, place


def test_a_requested_stop_anywhere_changes_nothing(tmp_path):
    prepare = LOADERS["own generator"]
    whole = train(tmp_path / "whole", prepare)
    for number, place in enumerate(PLACES):
        train(tmp_path / str(number), prepare, at(place, Run.request_stop))
        assert train(tmp_path / str(number), prepare) == whole, place


def test_a_crash_anywhere_changes_nothing(tmp_path):
    prepare = LOADERS["global generators"]
    whole = train(tmp_path / "whole", prepare)
    for number, place in enumerate(PLACES):
        with pytest.raises(ZeroDivisionError):
            train(tmp_path / str(number), prepare, at(place, lambda run: 1 / 0), save_every_steps=2)
        assert train(tmp_path / str(number), prepare) == whole, place


@pytest.mark.parametrize("loader", ["own generator", "state_dict", "shuffled above the loop"])
def test_resuming_after_every_single_step_changes_nothing(tmp_path, loader):
    whole = train(tmp_path / "whole", LOADERS[loader])
    for attempts in itertools.count(1):  # noqa: B007
        try:
            trail = train(tmp_path / "cut", LOADERS[loader], lambda run, place: preempt(run))
            break
        except Preempted:
            pass
    assert attempts > STEPS
    assert trail == whole


def test_groups_resume_whole_and_the_last_may_be_short(tmp_path):
    whole = train(tmp_path / "whole", LOADERS["list"], group=3)
    assert [entry[1][0] for entry in whole if entry[0] == "step"] == ["[0, 1, 2]", "[3]"] * EPOCHS
    assert stopped_then_resumed(tmp_path / "cut", LOADERS["list"], ("step", 2), group=3) == whole


def test_a_loader_with_a_state_dict_is_not_replayed(tmp_path):
    with Run(tmp_path) as run:
        for _ in run.batches(WithStateDict()):
            if run.step == 2:
                run.request_stop()
    loader = WithStateDict()
    with Run(tmp_path) as run:
        assert list(run.batches(loader)) == [(0, 4)]
    assert loader.loaded == 1


def torch_loaders():
    def data(torch):
        class Augmented(torch.utils.data.Dataset):
            def __init__(self, noise):
                self.noise = noise

            def __len__(self):
                return 2 * BATCHES

            def __getitem__(self, index):
                return index + self.noise * torch.rand(())

        return Augmented

    def plain(noise=1, **options):
        return lambda torch: torch.utils.data.DataLoader(data(torch)(noise), 2, shuffle=True, **options)

    def stateful(noise=1, **options):
        def make(torch):
            module = pytest.importorskip("torchdata.stateful_dataloader")
            return module.StatefulDataLoader(data(torch)(noise), 2, shuffle=True, **options)

        return make

    return {
        "no workers": plain(),
        "own generator": lambda torch: plain(generator=torch.Generator().manual_seed(3))(torch),
        "workers": plain(num_workers=2),
        "persistent workers": plain(0, num_workers=1, persistent_workers=True),
        "torchdata": stateful(),
        "torchdata with workers": stateful(0, num_workers=2),
        "torchdata with persistent workers": stateful(0, num_workers=1, persistent_workers=True),
    }


@pytest.mark.parametrize("kind", torch_loaders())
@pytest.mark.filterwarnings("ignore")
def test_a_shuffling_dataloader_resumes_exactly(tmp_path, kind):
    torch = pytest.importorskip("torch")
    prepare = once(lambda: torch_loaders()[kind](torch))
    dropout = []

    def run_once(name, place=None):
        def step(run, here):
            dropout.append((here, torch.rand(()).item()))
            if here == place:
                preempt(run)

        return train(tmp_path / name, prepare, step, seed=lambda: torch.manual_seed(0))

    whole, whole_dropout = run_once("whole"), dropout.copy()
    for number, place in enumerate([("step", 1), ("step", 3), ("below", 0), ("step", 5), ("below", 1)]):
        dropout.clear()
        with pytest.raises(Preempted):
            run_once(str(number), place)
        assert run_once(str(number)) == whole, place
        assert dropout == whole_dropout, place


def test_steps_in_several_loops_resume_exactly(tmp_path):
    def phases(directory, stop_at=None):
        random.seed(0), np.random.seed(0)
        state = {"trail": [], "rng": np.random.default_rng(0)}
        with Run(directory, state) as run:
            for total in (3, 6):
                random.random()
                for step in run.steps(total):
                    draw(state, "step", step)
                    if step == stop_at:
                        preempt(run)
        return state["trail"]

    whole = phases(tmp_path / "whole")
    for step in range(6):
        with pytest.raises(Preempted):
            phases(tmp_path / str(step), step)
        assert phases(tmp_path / str(step)) == whole, step


def test_entering_restores_the_global_streams_for_a_trainer_that_owns_the_loop(tmp_path):
    with Run(tmp_path) as run:
        random.random(), np.random.rand()
        run.end_step()
    expected = random.random(), np.random.rand()
    with Run(tmp_path) as run:
        assert (run.step, random.random(), np.random.rand()) == (1, *expected)


def test_when_a_timed_job_fires_does_not_change_training(tmp_path):
    def trail(directory, seconds):
        random.seed(0), np.random.seed(0)
        state = {"trail": [], "rng": np.random.default_rng(0)}
        drawn = []
        with Run(directory, state) as run:
            run.every(lambda step: drawn.append((np.random.rand(), state["rng"].random())), seconds=seconds)
            for step in run.steps(5):
                draw(state, "step", step)
        return state["trail"], drawn

    (quiet, never), (busy, drawn) = trail(tmp_path / "a", 3600), trail(tmp_path / "b", 0)
    assert (busy, never) == (quiet, [])
    assert not {value for value, _ in drawn} & {entry[3] for entry in busy}
    assert len(drawn) >= 5


def test_starting_a_finished_run_again_trains_and_writes_nothing(tmp_path):
    whole = train(tmp_path, LOADERS["list"])
    manifest = tmp_path / "checkpoints" / f"step-{STEPS}" / "manifest.json"
    before = manifest.read_bytes()
    assert train(tmp_path, LOADERS["list"], lambda run, place: pytest.fail("ran again")) == whole
    assert manifest.read_bytes() == before


def count_to(directory, total, **options):
    state = {"sum": 0}
    with Run(directory, state, **options) as run:
        for step in run.steps(total):
            state["sum"] += step
    return state["sum"]


def test_resume_with_a_step_rewinds_and_sets_the_later_ones_aside(tmp_path):
    count_to(tmp_path, 6, save_every_steps=2)
    assert count_to(tmp_path, 3, resume=2) == 3
    assert Checkpointer(tmp_path / "checkpoints").steps() == [2, 3]
    assert (tmp_path / "checkpoints" / "rewound-step-6").is_dir()


def test_resume_false_refuses_a_folder_with_a_checkpoint(tmp_path):
    count_to(tmp_path, 2, resume=False)
    with pytest.raises(CheckpointError, match=r"resume=False.*step 2"):
        count_to(tmp_path, 4, resume=False)
    assert count_to(tmp_path, 4) == 6


def test_a_damaged_newest_checkpoint_is_skipped_and_training_goes_on(tmp_path):
    count_to(tmp_path, 6, save_every_steps=2)
    (tmp_path / "checkpoints" / "step-6" / "stepkeeper.safetensors").write_bytes(b"")
    assert count_to(tmp_path, 7, save_every_steps=1) == 21
    assert (tmp_path / "checkpoints" / "damaged-step-6").is_dir()


def test_what_cannot_be_stored_is_refused_on_entry_with_its_path(tmp_path):
    with pytest.raises(UnstorableError, match=r"state\['hooks'\]\[1\]"), Run(tmp_path, {"hooks": [1, print]}):
        pytest.fail("entered")


def test_a_state_that_contains_itself_is_refused_on_entry(tmp_path):
    loop = []
    loop.append(loop)
    with pytest.raises(UnstorableError, match="contains itself"), Run(tmp_path, {"loop": loop}):
        pytest.fail("entered")


def test_a_folder_that_cannot_be_written_is_refused_on_entry(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file"), Run(tmp_path / "file" / "run"):
        pytest.fail("entered")


def test_a_second_run_on_the_same_folder_is_refused_and_the_first_goes_on(tmp_path):
    with Run(tmp_path) as run:
        with pytest.raises(CheckpointError, match="another run"), Run(tmp_path):
            pytest.fail("entered")
        assert list(run.steps(2)) == [0, 1]
    assert Checkpointer(tmp_path / "checkpoints").steps() == [2]


def test_a_loader_that_has_shrunk_is_an_error(tmp_path):
    with Run(tmp_path) as run:
        for batch in run.batches(range(9)):
            if batch == 5:
                break
    with pytest.raises(RuntimeError, match=r"6 batches into.*after 2"), Run(tmp_path) as run:
        list(run.batches(range(2)))
