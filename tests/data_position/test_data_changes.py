"""Data that is not as it was before a restart, and what loading changes in a loader."""

import contextlib
import functools
import signal
import types

import numpy as np
import pytest
from exact_support import Warnings, assert_exact, through_stops, warning_of

from stepkeeper import Preempted, Run

torch = pytest.importorskip("torch")
DataLoader = torch.utils.data.DataLoader


def said_on_resuming(directory, before, after):
    with Warnings() as said:
        with contextlib.suppress(Preempted), Run(directory, {"w": np.zeros(1)}) as run:
            for _ in run.batches(before):
                if run.step == 2:
                    signal.raise_signal(signal.SIGTERM)
        with Run(directory, {"w": np.zeros(1)}) as run:
            for _ in run.batches(after):
                pass
    return "".join(said)


class Batch:
    def __init__(self, number):
        self.store, self.made_at = types.SimpleNamespace(x=np.array([number])), object()


def test_other_data_is_noticed_though_the_last_batch_cannot_be_hashed(tmp_path):
    assert said_on_resuming(tmp_path / "same", [0, 1, object(), 3], [0, 1, object(), 3]) == ""
    assert "other batches" in said_on_resuming(tmp_path / "other", [0, 1, object(), 3], [0, 9, object(), 3])


def test_other_data_is_noticed_in_batches_of_a_class_of_ones_own(tmp_path):
    assert said_on_resuming(tmp_path / "same", map(Batch, range(4)), map(Batch, range(4))) == ""
    assert "other batches" in said_on_resuming(tmp_path / "other", *(map(Batch, [0, n, 2]) for n in (1, 9)))


class Files:
    def __init__(self, folder, names):
        self.samples = [(f"{folder}/{name}.png", 0) for name in names]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]


def test_files_that_are_listed_in_another_order_are_noticed_and_a_moved_folder_is_not(tmp_path):
    def loader(folder, names):
        return DataLoader(Files(folder, names))

    assert said_on_resuming(tmp_path / "moved", loader("here", "abcde"), loader("there", "abcde")) == ""
    said = said_on_resuming(tmp_path / "mixed", loader("here", "abcde"), loader("here", "cabed"))
    assert "holds them in another order" in said


class Growing:
    """A collate function that scales the data up as it goes."""

    def __init__(self):
        self.count = 0

    def __call__(self, examples):
        self.count += 1
        return sum(examples) * self.count


class Shards:
    """It keeps one shard in memory."""

    number, shard = -1, None

    def __len__(self):
        return 6

    def __getitem__(self, index):
        if self.number != index // 2:
            self.number, self.shard = index // 2, np.arange(2) + index // 2 * 2
        return self.shard[index % 2]


def summing(directory, make, carried=()):
    loader, total = make(), np.zeros(1)
    with Run(directory, {"total": total}) as run:
        run.carry(*carried)
        for _ in run.epochs(2):
            for batch in run.batches(loader):
                total += int(batch)
    return total.item()


def test_a_count_that_loading_keeps_is_named_and_can_be_carried(tmp_path):
    train = functools.partial(summing, make=lambda: DataLoader(range(5), collate_fn=Growing()))
    assert 'run.carry("loader.collate_fn.count")' in warning_of(train, tmp_path / "warned")
    assert_exact(tmp_path, functools.partial(train, carried=["loader.collate_fn.count"]), strides=[2])


def test_a_number_that_keeps_track_of_a_cache_is_not_named(tmp_path):
    assert_exact(tmp_path, functools.partial(summing, make=lambda: DataLoader(Shards())), strides=[4])


def test_torchdatas_loader_with_a_generator_shuffles_on_under_end_step(tmp_path):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def train(directory, stops=()):
        generator = torch.Generator().manual_seed(1)
        loader = stateful.StatefulDataLoader(range(6), 2, shuffle=True, generator=generator)
        state = {"loader": loader, "seen": [], "epoch": 0}
        with Run(directory, state) as run:
            while state["epoch"] < 3:
                for batch in loader:
                    state["seen"].append(batch.tolist())
                    if run.step in stops:
                        signal.raise_signal(signal.SIGTERM)
                    run.end_step()
                state["epoch"] += 1
        return state["seen"]

    stopped = through_stops(functools.partial(train, tmp_path / "stopped", stops=(1, 2, 3)), every=100)
    assert stopped == train(tmp_path / "unbroken")
