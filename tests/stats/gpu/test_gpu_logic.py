"""The arithmetic behind GPU records and snapshots, on a simulated GPU."""

import contextlib
import types

import pytest

from stepkeeper import Run, StepStatsCollector
from stepkeeper.stats.gpu import _clock as _gpu_clock
from stepkeeper.stats.gpu import _cuda
from stepkeeper.stats.gpu import _usage as _gpu_memory

MS = 1_000_000


class Gpu:
    """Its clock runs `rate` times as fast as the host's. A stream is busy until the host time `until`."""

    def __init__(self):
        self.now, self.rate, self.events = MS, 1, 0
        self.main, self.idle = (types.SimpleNamespace(cuda_stream=n, until=0) for n in (0, 1))

    def Event(gpu, enable_timing):
        class Event:
            def record(self, stream):
                self.fires = max(gpu.now, stream.until)

            def query(self):
                return self.fires <= gpu.now

            def elapsed_time(self, later):
                assert self.query()
                assert later.query()
                return (later.fires - self.fires) * gpu.rate / MS

        gpu.events += 1
        return Event()

    def clock(self):
        return _gpu_clock.GpuClock(0, lambda: self.now)


@pytest.fixture
def gpu(monkeypatch):
    gpu = Gpu()
    monkeypatch.setattr(_cuda, "running", lambda: gpu)
    monkeypatch.setattr(_cuda, "private_stream", lambda *_: gpu.idle)
    monkeypatch.setattr(_cuda, "beside_captures", contextlib.nullcontext)
    return gpu


def test_a_mark_is_read_only_once_reached_and_tells_when_that_was(gpu):
    clock, times = gpu.clock(), []
    gpu.main.until = 30 * MS
    clock.mark(gpu.main, times.append)
    clock.read()
    assert times == []
    gpu.now = 99 * MS
    clock.read()
    assert times == [30 * MS]


@pytest.mark.parametrize("rate", [1 - 50e-6, 1 + 50e-6])
def test_drift_never_adds_up_and_events_are_reused(gpu, rate):
    gpu.rate = rate
    clock, times, truths = gpu.clock(), [], []
    for _ in range(6000):
        gpu.main.until = gpu.now + 60 * MS
        truths.append(gpu.main.until)
        clock.mark(gpu.main, times.append)
        gpu.now += 100 * MS
    clock.read()
    assert times == pytest.approx(truths, rel=0, abs=0.1 * MS)
    assert gpu.events < 600 + 2 * _gpu_clock.BATCH


def test_an_anchor_that_was_held_up_shifts_nothing(gpu):
    clock, times = gpu.clock(), []
    gpu.now = 2000 * MS
    gpu.idle.until, gpu.main.until = 2300 * MS, 2400 * MS
    clock.mark(gpu.main, times.append)
    gpu.now = 3000 * MS
    clock.read()
    assert times == [pytest.approx(2400 * MS, abs=MS)]


def test_a_stuck_gpu_holds_a_bounded_number_of_marks(gpu):
    clock = gpu.clock()
    gpu.main.until = 2**62
    marks = [clock.mark(gpu.main) for _ in range(_gpu_clock.MAX_MARKS + 99)]
    assert marks.count(None) == 99
    gpu.now = 2**62
    assert clock.mark(gpu.main)


def test_a_span_on_a_failed_gpu_is_timed_on_the_host_and_raises_nothing_of_its_own(gpu):
    stats = StepStatsCollector()
    with pytest.raises(KeyError), stats.span("work", "cuda:0"):  # the simulation has no streams to give
        raise KeyError
    assert [(row.device, row.count, row.errors) for row in stats.summary()] == [("/device:GPU:0", 1, 1)]


@pytest.mark.parametrize(("step_ms", "expected"), [(300, [1, 2, 3, 4, 5, 6]), (100, [1, 2, 4, 4, 6, 6])])
def test_each_step_carries_the_first_memory_reading_after_it(step_ms, expected, monkeypatch):
    with Run(progress=False) as run:
        monkeypatch.setattr(_cuda, "loaded", lambda: True)
        monkeypatch.setattr(_cuda, "training_gpu", lambda: 2)
        monkeypatch.setattr(_cuda, "allocated_bytes", lambda _: (run.step, 99))
        monkeypatch.setattr(_gpu_memory, "monotonic_ns", lambda: (run.step * step_ms + 1000) * MS)
        list(run.steps(6))
    steps = [node.memory[0] for node in run.stats.device_step_stats().node_stats if node.node_name == "step"]
    assert [each.allocator_bytes_in_use for each in steps] == expected
    assert {(each.allocator_name, each.peak_bytes) for each in steps} == {("cuda:2", 99)}


def test_a_stage_of_any_size_brings_each_piece_to_its_place_and_touches_nothing_else(monkeypatch):
    torch = pytest.importorskip("torch")
    from stepkeeper._frameworks.torch import _from_gpu
    from stepkeeper.checkpoint._snapshot._arena import Piece

    monkeypatch.setattr(_from_gpu, "_PACKET_BYTES", 100)
    host = torch.zeros(640, dtype=torch.uint8)
    sources = {0: torch.ones(70), 280: torch.ones(9, 8).T, 600: torch.ones(3), 612: torch.ones(5).half()}
    pieces = [
        Piece(at, at + each.nbytes, each, host[at : at + each.nbytes].view(each.dtype).view(each.shape))
        for at, each in (sources | {622: torch.ones(7, dtype=torch.int8)}).items()
    ]
    for room in range(0, 1400, 7):
        route = _from_gpu.Route(pieces, torch.zeros(room, dtype=torch.uint8), host)
        route.stage.untyped_storage().resize_(0).resize_(room)
        for piece in pieces:
            piece.source.copy_(torch.randint(1, 99, piece.source.shape))
        route.take(pieces)
        route.send()
        assert all(torch.equal(piece.target, piece.source) for piece in pieces)
        assert not host[568:600].any()
        assert not host[629:].any()
    assert not route._direct
