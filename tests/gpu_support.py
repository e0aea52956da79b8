import pytest

torch = pytest.importorskip("torch")

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


def keep_busy(secs):
    """Queue work that holds up the current stream for roughly this long."""
    torch.cuda._sleep(int(secs * 1.7e9))


def is_busy():
    return not torch.cuda.current_stream().query()
