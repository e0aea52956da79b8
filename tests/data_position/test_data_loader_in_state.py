"""A torchdata loader that is itself a part of the state, as it must be for a trainer that owns the loop."""

import contextlib
import signal

import pytest

from stepkeeper import Preempted, Run

torch = pytest.importorskip("torch")
StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

BATCHES, EPOCHS = 3, 3


def with_end_step(run, loader, step):
    while run.step < BATCHES * EPOCHS:
        for batch in loader:
            step(batch)
            run.end_step()


def with_batches(run, loader, step):
    for _ in run.epochs(EPOCHS):
        for batch in run.batches(loader):
            step(batch)


def train(directory, loop, workers, stop_after=None):
    torch.manual_seed(0)
    loader = StatefulDataLoader(range(2 * BATCHES), batch_size=2, shuffle=True, num_workers=workers)
    state = {"loader": loader, "seen": []}

    def step(batch):
        state["seen"].append((batch.tolist(), torch.rand(()).item()))
        if len(state["seen"]) == stop_after:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Preempted) if stop_after else contextlib.nullcontext(), Run(directory, state) as run:
        loop(run, loader, step)
    return state["seen"]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("loop", [with_end_step, with_batches])
def test_it_resumes_to_the_same_batches_and_the_same_draws(tmp_path, loop, workers):
    expected = train(tmp_path / "whole", loop, workers)
    for stop_after in (1, BATCHES, BATCHES + 2, 2 * BATCHES):
        assert train(tmp_path / "preempted", loop, workers, stop_after) == expected[:stop_after]
    assert train(tmp_path / "preempted", loop, workers) == expected


@pytest.mark.skipif(not hasattr(signal, "sigwaitinfo"), reason="workers are not shielded here")
def test_workers_that_start_when_the_state_is_first_read_are_shielded_too(tmp_path):
    def blocked_signals(_):
        return signal.pthread_sigmask(signal.SIG_BLOCK, [])

    loader = StatefulDataLoader(
        range(1), num_workers=1, collate_fn=blocked_signals, multiprocessing_context="fork"
    )
    with Run(tmp_path, {"loader": loader}):
        [blocked] = loader
    assert signal.SIGTERM in blocked
