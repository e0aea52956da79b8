"""An epoch that goes on with another number of ranks, under real torchrun."""

import contextlib
from collections import Counter

import torch
from ranks_launcher import run_on_ranks
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler
from tqdm import tqdm

from stepkeeper import RankError, Run

SIZE = 53
KINDS = ["plain", "workers", "stateful", "in the state", "wrapped", "drop_last", "other batch size", "list"]


def make_loader(kind, attempt):
    data = range(SIZE)
    if kind in ("stateful", "in the state"):
        return StatefulDataLoader(data, 2, sampler=StatefulDistributedSampler(data))
    sampler = DistributedSampler(data, seed=5, drop_last=kind == "drop_last")
    options = {"num_workers": 1, "multiprocessing_context": "fork"} if kind == "workers" else {}
    loader = DataLoader(
        data, 3 if (kind, attempt) == ("other batch size", 2) else 2, sampler=sampler, **options
    )
    return list(loader) if kind == "list" else loader


def train(folder, attempts):
    """Each attempt takes some steps, or with None goes on to the end. Returns the examples of each epoch."""
    seen = {kind: [[], []] for kind in KINDS}
    for kind in KINDS:
        for attempt, steps in attempts:
            loader = make_loader(kind, attempt)
            with Run(folder / kind, {"loader": loader} if kind == "in the state" else {}) as run:
                last = steps and run.step + steps
                run.every(lambda step, last=last: step == last and run.request_stop(), steps=1, name="stop")
                run.ignore("seen")
                for epoch in run.epochs(2):
                    wrapped = tqdm(loader, disable=True) if kind == "wrapped" else loader
                    for index, batch in enumerate(run.batches(wrapped, limit=len(loader)), run.batch):
                        assert index == run.batch or kind == "other batch size"
                        steps_left = len(loader) * (2 - epoch) - run.batch
                        assert run._counters.total_steps == run.step + steps_left or kind != "plain"
                        seen[kind][epoch] += batch.tolist()
    return seen


def test_no_example_is_repeated_or_missed_through_two_changes_of_the_ranks(tmp_path):
    plan = [(2, [[0, 3]]), (3, [[1, 2], [2, 1]]), (2, [[3, 1], [4, None]])]
    launches = [run_on_ranks(tmp_path, ranks, train, attempts) for ranks, attempts in plan]
    for kind in KINDS:
        first, second = (
            Counter(example for results, _ in launches for seen in results for example in seen[kind][epoch])
            for epoch in (0, 1)
        )
        if kind == "list":
            assert first.total() > SIZE + 20
        elif kind == "drop_last":
            assert len(first) == first.total() == SIZE - 1
        else:
            assert set(first) == set(range(SIZE)), kind
            assert first.total() - SIZE < 2, kind
        assert second.total() == (SIZE - 1 if kind == "drop_last" else SIZE + 1)
    assert launches[1][1].count("The epoch starts again from its first batch") == 1


def below_the_loop(folder, fails):
    trained = []
    with contextlib.suppress(ValueError, RankError), Run(folder, {"epochs begun": 0}) as run:
        for epoch in run.epochs(2):
            run.state["epochs begun"] += 1
            for _ in run.batches(range(3)):
                trained.append(epoch)
            if fails:
                raise ValueError("in validation")
    return trained, run.state["epochs begun"]


def summing(folder, total):
    model, seen = torch.nn.Linear(1, 1), torch.zeros(())
    with Run(folder, {"model": model}) as run:
        for _ in run.steps(total):
            model(torch.ones(1)).backward()
            seen = seen + 1


def test_what_each_rank_had_summed_up_is_named(tmp_path):
    run_on_ranks(tmp_path, 2, summing, 2)
    assert "not added up anew: see seen, gradients that wait" in run_on_ranks(tmp_path, 1, summing, 2)[1]


def test_a_pass_that_was_finished_is_not_trained_on_again(tmp_path):
    run_on_ranks(tmp_path, 2, below_the_loop, True)
    assert run_on_ranks(tmp_path, 3, below_the_loop, False)[0] == [[[1, 1, 1], 2]] * 3
