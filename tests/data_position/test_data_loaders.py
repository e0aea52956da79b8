"""The way back into a pass: by index where there is one, and with the streams that the loader shares."""

import itertools
import random

import numpy as np
import pytest
from exact_support import Warnings, assert_exact, warning_of
from tqdm import tqdm

from stepkeeper import Run
from stepkeeper._data import _reading, _tape

torch = pytest.importorskip("torch")
DataLoader = torch.utils.data.DataLoader

pytestmark = pytest.mark.filterwarnings("ignore")
NOISE = [random.Random(0)]


class Augmented(torch.utils.data.Dataset):
    def __init__(self, size=10):
        self.size, self.loaded, self.transforms = size, [], [np.random.default_rng(0)]

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded.append(index)
        own = self.transforms[0].random() + NOISE[0].random()
        return torch.tensor([index, torch.rand(()) + random.random() + np.random.rand() + own])


class Pool:
    """A sampler that draws at each index, from the stream that the step draws from too."""

    def __iter__(self):
        left = list(range(10))
        while left:
            yield left.pop(random.randrange(len(left)))


class Buffered(torch.utils.data.IterableDataset):
    def __iter__(self):
        buffer = []
        for example in range(12):
            buffer.append(example)
            if len(buffer) == 3:
                yield buffer.pop(torch.randint(3, ()).item())


def endless(loader):
    while True:
        yield from loader


def mixed(loaders):
    while True:
        yield next(loaders[torch.randint(2, ())])


def trainer(make, epochs=2, **options):
    def train(directory):
        random.seed(0), np.random.seed(0), torch.manual_seed(0), NOISE[0].seed(0)
        loader = make()
        with Run(directory, {"seen": []}) as run:
            for _ in run.epochs(epochs):
                for batch in run.batches(loader, **options):
                    run.state["seen"].append((repr(batch), torch.rand(()).item(), random.random()))
        return run.state["seen"]

    return train


def without_stepkeeper(make, epochs=2, limit=None):
    random.seed(0), np.random.seed(0), torch.manual_seed(0), NOISE[0].seed(0)
    loader = make()
    batches = (batch for _ in range(epochs) for batch in itertools.islice(loader, limit))
    return [(repr(batch), torch.rand(()).item(), random.random()) for batch in batches]


def prepared(**options):
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(
        cpu=True, dataloader_config=accelerate.DataLoaderConfiguration(**options)
    )
    return accelerator.prepare(DataLoader(Augmented(), 3, shuffle=True))


def torchdatas(**options):
    module = pytest.importorskip("torchdata.stateful_dataloader")
    return module.StatefulDataLoader(Augmented(), 3, shuffle=True, **options)


INDEXED = {
    "plain": lambda: DataLoader(Augmented(), 3, shuffle=True),
    "own generator": lambda: DataLoader(
        Augmented(), 3, shuffle=True, generator=torch.Generator().manual_seed(1)
    ),
    "no batches": lambda: DataLoader(Augmented(4), None, shuffle=True),
    "in a bar": lambda: tqdm(DataLoader(Augmented(), 3, shuffle=True), disable=True),
    "lazy sampler": lambda: DataLoader(Augmented(), 3, sampler=Pool()),
    "workers": lambda: DataLoader(Augmented(), 3, shuffle=True, num_workers=2),
    "lazy sampler and workers": lambda: DataLoader(Augmented(), 2, sampler=Pool(), num_workers=1),
    "accelerate": prepared,
    "accelerate with a state": lambda: prepared(use_stateful_dataloader=True),
    "torchdata with workers": lambda: torchdatas(num_workers=2),
}


@pytest.mark.parametrize("kind", INDEXED)
def test_a_loader_with_an_index_gives_what_it_does_without_stepkeeper_through_any_stop(tmp_path, kind):
    assert assert_exact(tmp_path, trainer(INDEXED[kind]), strides=[1]) == without_stepkeeper(INDEXED[kind])


@pytest.mark.parametrize("limit", [None, 2])
def test_persistent_workers_go_on_augmenting_as_they_would_have(tmp_path, limit):
    def make():
        return DataLoader(Augmented(), 2, shuffle=True, num_workers=2, persistent_workers=True)

    assert_exact(tmp_path, trainer(make, epochs=3, limit=limit), strides=[2])


def stop_after(directory, loader, steps):
    seen = []
    with Run(directory) as run:
        run.ignore("seen")
        for batch in run.batches(loader):
            seen.append(batch)
            if run.step + 1 == steps:
                run.request_stop()
    return seen


def test_finished_batches_are_not_loaded(tmp_path):
    stop_after(tmp_path, DataLoader(Augmented(1000), 10, shuffle=True), 90)
    stop_after(tmp_path, DataLoader(data := Augmented(1000), 10, shuffle=True), 91)
    assert len(data.loaded) == 10


def test_another_batch_size_goes_on_at_the_same_example(tmp_path):
    seen = []
    with Warnings() as said:
        for size, steps in ((4, 3), (5, 5), (2, None)):
            torch.manual_seed(0)
            seen += stop_after(tmp_path, DataLoader(range(41), size, shuffle=True), steps)
    torch.manual_seed(0)
    assert (torch.cat(seen).tolist(), said) == (
        next(iter(DataLoader(range(41), 41, shuffle=True))).tolist(),
        [],
    )


@pytest.mark.parametrize(
    ("first", "second", "why"),
    [
        (
            lambda: DataLoader(range(20), 2),
            lambda: DataLoader(range(20), 2, shuffle=True),
            "in another order",
        ),
        (
            lambda: DataLoader(torch.zeros(20), 2),
            lambda: DataLoader(torch.ones(20), 2),
            "holds other examples",
        ),
        (
            lambda: DataLoader(Augmented(20), 2, num_workers=1),
            lambda: DataLoader(Augmented(20), 2),
            "it had workers",
        ),
        (lambda: range(10), lambda: [0, 1, 2, 9, 4, 5, 6], "gives other batches"),
    ],
)
def test_a_loader_that_is_not_as_it_was_is_named(tmp_path, caplog, first, second, why):
    stop_after(tmp_path, first(), 5)
    stop_after(tmp_path, second(), 6)
    assert why in caplog.text


SHARING = {
    "buffer": lambda: DataLoader(Buffered()),
    "endless": lambda: endless(DataLoader(Augmented(6), 2, shuffle=True)),
    "mixed": lambda: mixed([endless(DataLoader(range(at, at + 5), shuffle=True)) for at in (0, 10)]),
    "chained": lambda: itertools.chain(*(DataLoader(Augmented(), 2, shuffle=True) for _ in range(4))),
}


@pytest.mark.parametrize("most_notes", [256, 4])
@pytest.mark.parametrize("kind", SHARING)
def test_a_loader_that_shares_a_stream_with_the_step_resumes_exactly(tmp_path, monkeypatch, kind, most_notes):
    monkeypatch.setattr(_tape, "MOST_NOTES", most_notes)
    unbroken = assert_exact(tmp_path, trainer(SHARING[kind], limit=9), strides=[3])
    is_forked = kind in ("buffer", "mixed") and most_notes == 4
    assert (unbroken != without_stepkeeper(SHARING[kind], limit=9)) == is_forked


def test_a_sampler_of_ones_own_remembers_its_order_from_pass_to_pass(tmp_path):
    class Reshuffling:
        def __init__(self):
            self.order = np.arange(6)

        def __iter__(self):
            np.random.shuffle(self.order)
            return iter(self.order.tolist())

    assert_exact(tmp_path, trainer(lambda: DataLoader(range(6), 2, sampler=Reshuffling()), epochs=3))


def test_what_the_program_does_to_a_sampler_between_passes_is_not_undone(tmp_path):
    class Sampler:
        def __iter__(self):
            return iter(self.order)

        def shuffle(self, seed):
            self.order = random.Random(seed).sample(range(6), 6)

    def train(directory):
        loader = DataLoader(range(6), 3, sampler=(sampler := Sampler()))
        with Run(directory, {"seen": []}) as run:
            for epoch in run.epochs(4):
                sampler.shuffle(epoch)
                for batch in run.batches(loader):
                    run.state["seen"] += batch.tolist()
        return run.state["seen"]

    assert_exact(tmp_path, train, strides=[3, 6])


def test_the_programs_own_set_epoch_stands_and_its_changes_to_a_dataset_are_named(tmp_path):
    def train(directory):
        sampler = torch.utils.data.DistributedSampler(data := Augmented(), num_replicas=1, rank=0)
        loader = DataLoader(data, 5, sampler=sampler)
        with Run(directory) as run:
            for epoch in run.epochs(1):
                sampler.set_epoch(epoch + 7)
                for _ in run.batches(loader):
                    assert sampler.epoch == 7
                loader.dataset.size += 1

    assert 'run.carry("loader.dataset.size")' in warning_of(train, tmp_path)


class LateGenerator(Augmented):
    rng = None

    def __getitem__(self, index):
        self.rng = self.rng or random.Random(0)
        return self.rng.random()


class KeepsIterator:
    def __init__(self):
        self.batches = itertools.count()

    def __iter__(self):
        return itertools.islice(self.batches, 4)


def test_workers_that_make_a_generator_late_load_the_finished_batches_again(tmp_path):
    assert_exact(tmp_path, trainer(lambda: DataLoader(LateGenerator(), 3, num_workers=1)), strides=[2])


@pytest.mark.parametrize(
    ("make", "why"),
    [(lambda: DataLoader(LateGenerator(), 2), "loader.dataset.rng late"), (KeepsIterator, "loader.batches")],
)
def test_what_a_loader_keeps_and_a_resume_would_lose_is_named_in_the_first_steps(tmp_path, make, why):
    assert why in warning_of(trainer(make), tmp_path)


def test_a_shuffled_stream_in_a_stateful_loader_loses_no_example(tmp_path):
    datasets = pytest.importorskip("datasets")
    module = pytest.importorskip("torchdata.stateful_dataloader")

    def make():
        stream = datasets.Dataset.from_dict({"at": list(range(12))}).to_iterable_dataset()
        return module.StatefulDataLoader(stream.shuffle(seed=0, buffer_size=5), 3)

    assert_exact(tmp_path, trainer(make), strides=[3])


def test_a_subclass_that_only_wraps_another_loader_resumes(tmp_path):
    class OnDevice(DataLoader):
        def __init__(self, inner):
            self.inner = inner

        def __iter__(self):
            return (batch.float() for batch in self.inner)

        def __len__(self):
            return len(self.inner)

    assert_exact(tmp_path, trainer(lambda: OnDevice(DataLoader(range(6), 2, shuffle=True))))


def test_tf_data_reshuffles_as_it_would_have(run_program):
    source = """
        import contextlib, signal, tensorflow as tf
        from stepkeeper import Preempted, Run

        def train(directory, stop=None):
            tf.random.set_seed(0)
            data = tf.data.Dataset.range(6).shuffle(6, seed=0).batch(2)
            with contextlib.suppress(Preempted), Run(directory, {"seen": []}) as run:
                for _ in run.epochs(3):
                    for batch in run.batches(data):
                        run.state["seen"] += batch.numpy().tolist()
                        if run.step == stop:
                            signal.raise_signal(signal.SIGTERM)
            return run.state["seen"]

        assert [train("stopped", stop) for stop in (2, 4, None)][-1] == train("unbroken")
    """
    result = run_program(source)
    if "No module named 'tensorflow'" in result.stderr:
        pytest.skip("TensorFlow is not installed")
    assert result.returncode == 0, result.stderr


def test_a_long_replay_shows_its_progress(tmp_path, monkeypatch, caplog):
    stop_after(tmp_path, iter(range(100)), 50)
    monkeypatch.setattr(_reading, "monotonic", itertools.count().__next__)
    stop_after(tmp_path, iter(range(100)), 51)
    assert "reading the loader up to the checkpoint: batch 10/50, 40" in caplog.text


def test_a_replay_that_outlasts_the_time_limit_is_an_error(tmp_path):
    def slow(run):
        yield 0
        run.coord.wait_for_stop()
        yield from range(9)

    stop_after(tmp_path, range(10), 5)
    with pytest.raises(RuntimeError, match="would on every restart"), Run(tmp_path, time_limit_secs=1) as run:
        list(run.batches(slow(run)))


def test_workers_from_a_fork_server_resume_exactly(run_program):
    """That is how Python starts them unless it is told otherwise."""
    source = """
        import contextlib, random, signal, numpy as np, torch
        from torch.utils.data import DataLoader
        from stepkeeper import Preempted, Run

        class Augmented(torch.utils.data.Dataset):
            def __len__(self):
                return 8

            def __getitem__(self, index):
                return index + torch.rand(()).item() + random.random() + np.random.rand()

        def make(persists):
            torch.manual_seed(0)
            return DataLoader(Augmented(), 2, True, num_workers=2, persistent_workers=persists)

        def train(directory, persists, stop=None):
            loader = make(persists)
            with contextlib.suppress(Preempted), Run(f"{directory}-{persists}", {"seen": []}) as run:
                for _ in run.epochs(2):
                    for batch in run.batches(loader):
                        run.state["seen"] += batch.tolist()
                        if run.step == stop:
                            signal.raise_signal(signal.SIGTERM)
            return run.state["seen"]

        if __name__ == "__main__":
            for persists in (False, True):
                *_, cut, resumed = [train("cut", persists, stop) for stop in (0, 5, None)]
                print(cut != resumed == train("whole", persists))
            loader = make(False)
            plain = [each for _ in range(2) for batch in loader for each in batch.tolist()]
            print(plain == train("whole", False))
    """
    result = run_program(source)
    assert (result.stdout.split(), "not bit for bit" in result.stderr) == (["True"] * 3, False), result.stderr
