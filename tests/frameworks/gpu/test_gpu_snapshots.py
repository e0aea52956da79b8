import gc
import json

import pytest
from gpu_support import is_busy, keep_busy, needs_gpu, torch

from stepkeeper import Run, ScopedAllocatorOptions
from stepkeeper._frameworks.torch import _from_gpu
from stepkeeper._frameworks.torch._from_gpu import Route
from stepkeeper.checkpoint import Checkpointer
from stepkeeper.checkpoint._state._encode import encode

pytestmark = needs_gpu

MIB = 1 << 20


@pytest.fixture(autouse=True)
def empty_gpu():
    yield
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture(params=["staged", "half staged", "direct", "fresh", "refused"])
def checkpointer(request, tmp_path, monkeypatch):
    """One for each way that a tensor can take to the host."""
    share = {"half staged": 0.5, "direct": 0}.get(request.param, 1)
    spare = _from_gpu._Lane._spare_bytes
    monkeypatch.setattr(
        _from_gpu._Lane, "_spare_bytes", lambda lane, wanted: spare(lane, int(wanted * share))
    )
    if request.param == "refused":
        monkeypatch.setattr("stepkeeper._frameworks.torch._pinned._PORTABLE", 1 << 20)  # no such flag
    allocator = ScopedAllocatorOptions(enable_op=["other"]) if request.param == "fresh" else None
    with Checkpointer(tmp_path, allocator=allocator) as checkpointer:
        yield checkpointer


def restored(checkpointer, names):
    state = dict.fromkeys(names)
    checkpointer.restore(state)
    return state


def bits(tensor):
    return tensor.resolve_conj().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def test_every_kind_of_tensor_comes_back_bit_for_bit(checkpointer):
    def noise(*shape):
        return torch.randn(shape, device="cuda")

    for step, size in enumerate([3, 3, 70_001, 5]):
        dtypes = [torch.bfloat16, torch.half, torch.double, torch.int8, torch.float8_e4m3fn, torch.uint16]
        tensors = [(noise(size).abs() * 9).to(dtype) for dtype in dtypes]
        tensors += [noise(size), torch.randn(2), noise(), noise(0), noise(size) > 0, noise(5, 7).T]
        tensors += [noise(9, 9)[::2, 1:], noise(3).expand(4, 3), torch.complex(noise(4), noise(4)).conj()]
        tensors += [noise(2, 3, 4, 5).to(memory_format=torch.channels_last), noise(9 * MIB)]
        checkpointer.save(step, {"host": torch.ones(size), "tensors": tensors, "more": {"w": noise(7)}})
        for ours, theirs in zip(restored(checkpointer, ["tensors"])["tensors"], tensors, strict=True):
            assert (ours.device, ours.dtype, ours.shape) == (theirs.device, theirs.dtype, theirs.shape)
            assert bits(ours) == bits(theirs)


def test_work_before_and_after_on_any_stream_never_tears_a_snapshot(checkpointer):
    weights = [torch.zeros(4 * MIB, device="cuda") for _ in range(16)]
    streams = [torch.cuda.current_stream(), torch.cuda.Stream()]
    for step in range(1, 5):
        torch.cuda.synchronize()
        with torch.cuda.stream(streams[step % 2]):
            keep_busy(0.05)
            for weight in weights:
                weight.fill_(step)
        with torch.inference_mode(step == 1):
            checkpointer.save(step, {"weights": weights})
        with torch.cuda.stream(streams[step // 2 % 2]):
            for weight in reversed(weights):
                weight.fill_(-1)
        assert torch.cat(restored(checkpointer, ["weights"])["weights"]).unique().tolist() == [step]


def test_only_what_is_needed_is_pinned_and_only_until_close(tmp_path):
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"w": torch.ones(65 * MIB, dtype=torch.uint8, device="cuda")})
        buffer = torch.from_numpy(checkpointer._manager._slots._current.arena._buffer)
        at = [torch.from_numpy(buffer.numpy()[mib * MIB :]) for mib in (0, 64, 66)]
        assert [each.is_pinned() for each in at] == [True, True, False]
    assert not at[0].is_pinned()


def test_save_returns_while_the_copy_travels_and_all_memory_is_still_there_for_the_program(
    tmp_path, monkeypatch
):
    send = Route.send

    def send_late(*arguments):
        keep_busy(1)
        send(*arguments)

    weights = torch.ones(256 * MIB, device="cuda")
    free = torch.cuda.mem_get_info()[0]
    with Checkpointer(tmp_path) as checkpointer:
        monkeypatch.setattr(Route, "send", send_late)
        checkpointer.save(1, {"w": weights})
        [(_, arrived)] = checkpointer._manager._slots._current.arena._downloader._pinned.writes
        assert not arrived.query()
        everything = torch.zeros(free - 256 * MIB, dtype=torch.uint8, device="cuda")
        del everything
        torch.cuda.empty_cache()
        assert restored(checkpointer, ["w"])["w"].min() == 1


def test_reading_a_loss_does_not_wait_for_the_whole_copy(tmp_path):
    weights = torch.ones(1024 * MIB, device="cuda")
    weights[0].item()
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer._manager._slots._current.arena.start_copy(encode({"w": weights}))
        [(_, arrived)] = checkpointer._manager._slots._current.arena._downloader._pinned.writes
        assert weights[0].item() == 1
        assert not arrived.query()


def test_a_process_at_its_limit_of_gpu_memory_is_still_saved(tmp_path):
    weights = torch.randn(256 * MIB, device="cuda")
    with Checkpointer(tmp_path) as checkpointer:
        torch.cuda.set_per_process_memory_fraction(
            torch.cuda.memory_reserved() / torch.cuda.mem_get_info()[1]
        )
        try:
            checkpointer.save(1, {"w": weights})
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        assert torch.equal(restored(checkpointer, ["w"])["w"], weights)


def test_a_full_gpu_is_still_saved(tmp_path):
    weights = [torch.randn(16 * MIB, device="cuda") for _ in range(8)]
    with Checkpointer(tmp_path) as checkpointer:
        filler = torch.empty(torch.cuda.mem_get_info()[0] - 200 * MIB, dtype=torch.uint8, device="cuda")
        checkpointer.save(1, {"w": weights})
        del filler
        assert all(map(torch.equal, restored(checkpointer, ["w"])["w"], weights, strict=False))


@pytest.mark.parametrize("jobs", [[], ["export"]])
def test_then_gets_the_values_of_its_own_step_on_the_host(jobs):
    weights, seen = torch.zeros(64 * MIB, device="cuda"), []
    with Run(allocator=ScopedAllocatorOptions(enable_op=jobs), progress=False) as run:
        run.every(
            lambda _: weights, steps=1, then=lambda w: seen.append((w.is_cpu, w[-1].item())), name="export"
        )
        for _ in run.steps(4):
            keep_busy(0.01)
            weights += 1
    assert seen == [(True, step) for step in (1, 2, 3, 4)]


def test_forked_loader_workers_run_beside_spans_and_a_pinned_snapshot(run_program):
    result = run_program("""
        import gc, torch
        from stepkeeper import Run
        total = torch.zeros(1 << 22, device="cuda")
        def collate(items):
            gc.collect()
            with run.span("collate", "cuda"):
                run.stats.summary()
                return torch.tensor(items)
        loader = torch.utils.data.DataLoader(
            range(4), num_workers=2, collate_fn=collate, pin_memory=True, multiprocessing_context="fork"
        )
        with Run("run", {"total": total}, save_every_steps=1) as run:
            for epoch in run.epochs(3):
                for batch in run.batches(loader):
                    with run.span("add", "cuda"):
                        total += batch.cuda()
                    run.log(total=total[0])
        total.zero_()
        with Run("run", {"total": total}):
            print(total.unique().item())
    """)
    assert (result.returncode, result.stdout.strip()) == (0, "18.0"), result.stderr


def test_log_does_not_wait_and_keeps_the_value_of_that_moment_on_any_stream(tmp_path):
    loss = torch.zeros((), device="cuda")
    keep_busy(0)
    loss.fill_(0).clone()
    torch.cuda.synchronize()
    with Run(tmp_path, {"loss": loss}, keep=1, keep_best=("loss", "min"), progress=False) as run:
        for step in run.steps(4):
            with torch.cuda.stream(torch.cuda.Stream() if step % 2 else None):
                keep_busy(0.2)
                run.log(loss=loss.fill_([5, 3, 4, 6][step]))
                assert is_busy()
                loss.fill_(-1)
    assert Checkpointer(tmp_path / "checkpoints", keep_best=("loss", "min")).best_step() == 2
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [row["loss"] for row in rows] == [5, 3, 4, 6]


def test_conjugate_and_negative_views_keep_their_signs_behind_a_long_copy(checkpointer):
    for step in range(5):
        values = torch.randn(MIB, dtype=torch.complex64, device="cuda")
        views = {"conjugate": values.conj(), "negative": values.conj().imag}
        checkpointer.save(step, {"first": torch.randn(16 * MIB, device="cuda"), **views})
        for name, ours in restored(checkpointer, views).items():
            assert torch.equal(ours, views[name])
