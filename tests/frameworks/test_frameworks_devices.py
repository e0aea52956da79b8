"""Versions of torch, and accelerators, that the tests do not have: shown with stand-ins."""

from unittest import mock

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from stepkeeper import Run  # noqa: E402
from stepkeeper._frameworks import Piece  # noqa: E402
from stepkeeper._frameworks.torch import _adapter, _device_random, _from_gpu  # noqa: E402


def test_too_old_a_torch_is_refused_on_entering(run_program):
    result = run_program("""
        import sys, types
        sys.modules["torch"] = torch = types.ModuleType("torch")
        torch.__version__ = "2.8.1+cpu"
        from stepkeeper import Run
        with Run("run"):
            pass
    """)
    assert "stepkeeper needs torch 2.9 or later, and this is torch 2.8.1+cpu" in result.stderr


@pytest.fixture(params=["xpu", "mps"])
def generator(request, monkeypatch):
    """One of the CPU's, in the place where torch keeps the device's."""
    generator = torch.Generator()
    if request.param == "xpu":
        monkeypatch.setattr(torch.version, "xpu", "20250101")
        monkeypatch.setattr(torch.xpu, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.xpu, "default_generators", (torch.Generator(), generator))
    else:
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
        monkeypatch.setattr(torch.mps, "_default_mps_generator", generator)
    monkeypatch.setattr(_adapter, "ON_DEVICES", _device_random.device_generators())
    return generator


def test_the_random_state_of_xpu_and_mps_resumes(tmp_path, generator):
    def train(name, total):
        generator.manual_seed(0)
        with Run(tmp_path / name, {"draws": []}) as run:
            for _ in run.steps(total):
                run.state["draws"].append(torch.rand(1, generator=generator).item())
        return run.state["draws"]

    train("cut", 2)
    assert train("cut", 4) == train("whole", 4)


def test_a_view_is_copied_without_gathering_it_when_there_is_no_room(monkeypatch):
    def full(*arguments):
        raise torch.OutOfMemoryError

    pairs = torch.randn(6, 8, dtype=torch.complex64)
    views = [pairs.T, pairs[1::2, 3:], pairs.conj().T, pairs.conj().imag, pairs[0].expand(3, 8), pairs]
    targets = [torch.empty(each.shape, dtype=each.dtype) for each in views]
    monkeypatch.setattr(torch, "_foreach_copy_", full)
    _from_gpu.copy_to_host(targets, views)
    assert all(map(torch.equal, targets, views, strict=False))


@pytest.fixture
def fake_cuda(monkeypatch):
    """Its `mock_calls` has all that is asked of `torch.cuda`, in order."""
    cuda = mock.MagicMock()
    for name in ("device", "stream", "synchronize", "Event", "memory_stats_as_nested_dict", "mem_get_info"):
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    monkeypatch.setattr(_from_gpu, "Pinned", mock.MagicMock())
    monkeypatch.setattr(_from_gpu.cuda, "private_stream", mock.MagicMock())
    return cuda


def test_a_stream_is_entered_and_left_while_its_own_gpu_is_current(fake_cuda, monkeypatch):
    monkeypatch.setattr(_from_gpu._Lane, "start", mock.MagicMock())
    source = mock.Mock(get_device=lambda: 1)
    _from_gpu.Downloader(np.zeros(8, np.uint8)).start([Piece(0, 8, source, None)])
    blocks = [name for name, *_ in fake_cuda.mock_calls if name.endswith(("__enter__", "__exit__"))]
    assert blocks == ["device().__enter__", "stream().__enter__", "stream().__exit__", "device().__exit__"]
    fake_cuda.device.assert_called_once_with(1)


def test_with_a_pluggable_allocator_nothing_is_staged_on_the_gpu(fake_cuda):
    fake_cuda.mem_get_info.return_value = 1 << 30, 1 << 30
    fake_cuda.memory_stats_as_nested_dict.side_effect = [
        {"num_device_free": 0},
        RuntimeError("not supported"),
    ]
    assert [_from_gpu._Lane(0)._spare_bytes(4096) for _ in range(2)] == [4096, 0]
