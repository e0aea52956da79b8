import threading
import time

import pytest
from gpu_support import is_busy, keep_busy, needs_gpu, torch

from stepkeeper import Coordinator, LooperThread, Run, StepStatsCollector
from stepkeeper.stats.gpu import _clock as _gpu_clock

pytestmark = needs_gpu


@pytest.fixture
def stats():
    """A collector, with the kernels loaded and the GPU idle: loading a kernel waits for the GPU."""
    keep_busy(0)
    torch.ones(1, device="cuda").add_(1).clone().item()
    return StepStatsCollector()


def records(stats, device="cuda:0"):
    torch.cuda.synchronize()
    nodes = stats.device_step_stats(device).node_stats
    return [(n.node_name, n.all_start_nanos, n.all_start_nanos + n.all_end_rel_nanos) for n in nodes]


@pytest.mark.parametrize("device", ["cuda", "cuda:0", "/device:GPU:0", torch.device("cuda", 0)], ids=repr)
def test_a_span_times_the_gpu_and_neither_it_nor_a_reader_waits(stats, device):
    with stats.span("host"), stats.span("work", device):
        keep_busy(0.3)
    assert stats.devices() == ["/device:CPU:0"]
    assert is_busy()
    [(_, start, end)], [(_, host_start, host_end)] = records(stats), records(stats, "cpu")
    assert end - start > 0.2e9
    assert host_start <= start <= host_end + 1e6 < end


def test_spans_agree_with_the_profiler(stats):
    matrix = torch.randn(4096, 4096, device="cuda")
    matrix @ matrix
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        matrix @ matrix
        for _ in range(20):
            with stats.span("product", "cuda"):
                matrix @ matrix
        torch.cuda.synchronize()
    theirs = sum(event.device_time_total for event in profile.key_averages()) / 1e6 / 21
    assert stats.summary()[0].mean_secs == pytest.approx(theirs, rel=0.05)


def test_records_stay_lined_up_with_the_host_across_anchors(stats, monkeypatch):
    monkeypatch.setattr(_gpu_clock, "ANCHOR_NS", 10_000_000)
    for _ in range(50):
        with stats.span("host"):
            with stats.span("outer", "cuda"), stats.span("inner", "cuda"):
                keep_busy(0.002)
            torch.cuda.synchronize()
    on_gpu = records(stats)
    for host, outer, inner in zip(records(stats, "cpu"), on_gpu[::2], on_gpu[1::2], strict=True):
        assert host[1] <= outer[1] <= inner[1] < inner[2] <= outer[2] <= host[2]


def test_a_span_follows_the_current_stream(stats):
    with stats.span("slow", "cuda"):
        keep_busy(0.3)
    with torch.cuda.stream(side := torch.cuda.Stream()), stats.span("quick", "cuda"):
        keep_busy(0.01)
    side.synchronize()
    assert [row.name for row in stats.summary()] == ["quick"]
    (_, _, slow_end), (_, start, end) = records(stats)
    assert start + 5e6 < end < slow_end


def test_unread_spans_reuse_a_few_events_and_are_all_counted(stats):
    @stats.span("tick", "cuda")
    def tick(n):
        return 1 / n

    for n in range(5000):
        tick(n + 1)
    with pytest.raises(ZeroDivisionError):
        tick(0)
    clock = _gpu_clock.clock_of(0)
    assert len(clock._spare_events) + sum(map(len, clock._marks.values())) < 2000
    torch.cuda.synchronize()
    assert [(row.count, row.errors) for row in stats.summary()] == [(5001, 1)]


def test_spans_logs_and_readers_leave_a_graph_capture_intact(stats):
    from stepkeeper._frameworks import capture_scalar

    total, graph, read = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph(), []
    with stats.span("before", "cuda"):
        logged = capture_scalar("total", total.add_(1))
    with torch.cuda.graph(graph), stats.span("captured", "cuda"):
        total.add_(1)
        reader = threading.Thread(target=lambda: read.extend([len(stats.summary()), logged.read()]))
        reader.start()
        reader.join()
        with pytest.raises(RuntimeError, match="after a replay"):
            capture_scalar("total", total)
    with stats.span("replay", "cuda"):
        graph.replay()
    assert (total.item(), read) == (2, [1, 1])
    assert [name for name, *_ in records(stats)] == ["before", "replay"]


def test_a_span_inside_a_compiled_function_records_each_call(stats):
    @torch.compile(backend="aot_eager")
    def double_and_add(x):
        x = x * 2
        with stats.span("inside", "cuda"):
            return x + 1

    assert [double_and_add(torch.full((1,), n, device="cuda")).item() for n in range(12)] == [
        *range(1, 24, 2)
    ]
    assert len(records(stats)) == 12


def test_a_looper_and_an_absent_gpu_are_timed_on_the_host(stats):
    keep_busy(0.3)
    with Coordinator(stats=stats) as coord:
        LooperThread.loop(coord, None, coord.request_stop, name="tick", device="cuda:0").join()
    with stats.span("label", "cuda:63"):
        pass
    assert [row.name for row in stats.summary()] == ["tick", "label"]
    assert is_busy()


def test_steps_carry_the_allocators_bytes_and_leave_its_peak_alone(stats):
    torch.cuda.reset_peak_memory_stats()
    kept, expected = [], []
    with Run(progress=False) as run:
        for step in run.steps(4):
            kept.append(torch.empty(1 << 20, device="cuda"))
            torch.empty((64 if step == 1 else 1) << 20, device="cuda")
            expected.append(("cuda:0", torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()))
            time.sleep(0.26)  # quicker steps would share a reading
    steps = [node.memory[0] for node in run.stats.device_step_stats().node_stats if node.node_name == "step"]
    assert [(m.allocator_name, m.allocator_bytes_in_use, m.peak_bytes) for m in steps] == expected
    assert torch.cuda.max_memory_allocated() == expected[1][2] > 256 << 20


def test_a_process_that_uses_no_gpu_never_initialises_cuda(run_program):
    program = """
        import ctypes, torch
        from stepkeeper import Run
        model = torch.nn.Linear(2, 2)
        with Run("run", {"model": model}, save_every_steps=2) as run:
            run.every(lambda step: model.state_dict(), seconds=0, then=len)
            for step in run.steps(run.step + 5):
                with run.span("work", "cuda"):
                    run.log(loss=model(torch.randn(2)).sum())
        not_initialised = 3
        count = ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
        print(run.step, run.stats.devices()[-1], torch.cuda.is_initialized(), count == not_initialised)
    """
    for step in ("5", "10"):
        result = run_program(program)
        assert result.stdout.split() == [step, "/device:GPU:0", "False", "True"], result.stderr
