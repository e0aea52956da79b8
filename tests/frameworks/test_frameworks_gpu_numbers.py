"""Resuming on a GPU of another number, shown with stand-ins for torch's generators."""

import struct

import pytest
from exact_support import Warnings

torch = pytest.importorskip("torch")

from stepkeeper import Run  # noqa: E402
from stepkeeper._frameworks.torch import _adapter, _device_random  # noqa: E402


class Philox:
    """Has the state of torch's CUDAGeneratorImpl and XPUGeneratorImpl: a seed and an offset."""

    def __init__(self, seed):
        self.manual_seed(seed)

    def manual_seed(self, seed):
        self.seed, self.offset = seed, 0

    def initial_seed(self):
        return self.seed

    def get_state(self):
        return torch.tensor(list(struct.pack("QQ", self.seed, self.offset)), dtype=torch.uint8)

    def set_state(self, state):
        self.seed, self.offset = struct.unpack("QQ", bytes(state.tolist()))


class Machine:
    """The GPUs as a new process finds them. The backend begins when one is first used."""

    def __init__(self, kind, count, monkeypatch):
        self.generators, self.used = [], set()
        self._count, self._deferred = count, []
        backend = getattr(torch, kind)
        monkeypatch.setattr(backend, "default_generators", self.generators)
        monkeypatch.setattr(backend, "is_initialized", lambda: bool(self.used))
        monkeypatch.setattr(backend, "_lazy_call", lambda call, seed: self._deferred.append(call))
        if kind == "cuda":
            monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", self._is_used, raising=False)
            monkeypatch.setattr(_adapter.cuda, "running", lambda: None)  # only the generators have stand-ins
        else:
            monkeypatch.setattr(backend, "memory_reserved", self._is_used)
        monkeypatch.setattr(_adapter, "ON_DEVICES", {kind: _device_random.GpuGenerators(backend)})

    def _is_used(self, index):
        assert index < len(self.generators), "torch raises for a GPU that the machine lacks"
        return index in self.used

    def use(self, index):
        if not self.generators:
            self.generators += [Philox(100 + each) for each in range(self._count)]
            for call in self._deferred:
                call()
        self.used.add(index)

    def draw(self, index):
        self.use(index)
        generator = self.generators[index]
        generator.offset += 4
        return [generator.seed, generator.offset]


@pytest.fixture(params=["cuda", "xpu"])
def train(request, tmp_path, monkeypatch):
    """Go on until step `total`, with the model on some GPUs, and drawing on those that `draws_on` gives."""

    def train(total, model_on, draws_on=None, count=4):
        machine = Machine(request.param, count, monkeypatch)
        for index in model_on:
            machine.use(index)
        with Run(tmp_path, {"draws": []}) as run:
            run.ignore("machine")
            run.every(lambda _: [machine.draw(index) for index in machine.used], seconds=0)  # is undone
            for step in run.steps(total):
                run.state["draws"] += map(machine.draw, draws_on(step) if draws_on else model_on)
        return run.state["draws"]

    return train


def stream_of(index, draws):
    return [[100 + index, 4 * number] for number in range(1, draws + 1)]


@pytest.mark.parametrize("gpus", [(0, 1), (1, 1), (0, 1, 0), (3, 1, 2, 2, 0)])
def test_the_stream_follows_a_program_from_gpu_to_gpu(train, gpus):
    for attempt, index in enumerate(gpus, 1):
        draws = train(2 * attempt, [index])
    assert draws == stream_of(gpus[0], 2 * len(gpus))


@pytest.mark.parametrize(("before", "after"), [(4, 1), (4, 2), (1, 4)])
def test_the_stream_follows_to_a_machine_with_another_number_of_gpus(train, before, after):
    train(2, [before - 1], count=before)
    assert train(4, [after - 1], count=after) == stream_of(before - 1, 4)


def test_a_machines_only_gpu_gets_the_stream_before_its_first_use(train):
    train(2, [3])
    assert train(4, [], lambda _: [0], count=1) == stream_of(3, 4)


@pytest.mark.parametrize("next_gpu", [0, 1, 2])
def test_the_stream_follows_after_an_attempt_that_drew_nothing(train, next_gpu):
    train(2, [0])
    train(3, [1], lambda _: [])
    train(5, [next_gpu])
    assert train(7, [3]) == stream_of(0, 6)


@pytest.mark.parametrize("model_on", [[], [1], [0, 1]])
def test_a_gpu_that_is_first_used_in_a_step_keeps_its_stream(train, model_on):
    for total in (2, 4, 6):
        draws = train(total, model_on, lambda step: [2] if step % 2 else [])
    assert draws == stream_of(2, 3)


@pytest.mark.parametrize("model_on", [[], [0], [2], [0, 1]])
def test_the_streams_of_several_gpus_are_restored_by_number(train, model_on):
    train(2, model_on, lambda _: [0, 1])
    draws = train(4, model_on, lambda _: [0, 1])
    assert (draws[::2], draws[1::2]) == (stream_of(0, 4), stream_of(1, 4))


@pytest.mark.parametrize(("after", "named"), [([0, 1], []), ([2, 3], ["the GPUs in use [0, 1] -> [2, 3]"])])
def test_a_resume_names_a_change_of_numbers(train, after, named):
    train(2, [0, 1])
    with Warnings() as said:
        train(4, after)
    assert [line.rpartition("draw differently: ")[2] for line in said] == named


def test_also_of_gpus_that_are_first_used_inside_the_block(train):
    train(2, [], lambda _: [0, 1])
    with Warnings() as said:
        train(4, [], lambda _: [2, 3])
    assert [line.rpartition("draw differently: ")[2] for line in said] == ["the GPUs in use [0, 1] -> [2, 3]"]


def test_a_second_gpu_that_has_yet_to_draw_keeps_its_seed(train):
    train(2, [0, 1], lambda _: [0])
    assert train(4, [0, 1], lambda _: [1]) == stream_of(0, 2) + stream_of(1, 2)
