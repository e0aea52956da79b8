"""Saves that cannot have the GPU memory that they would like."""

import shutil
import subprocess
from pathlib import Path

import pytest
from gpu_support import needs_gpu, torch

from stepkeeper import Checkpointer, ScopedAllocatorOptions

pytestmark = needs_gpu

ALLOCATOR = """
#include <cuda_runtime_api.h>
extern "C" void* take(size_t size, int device, cudaStream_t stream) {
    void* memory = nullptr;
    cudaMalloc(&memory, size);
    return memory;
}
extern "C" void give_back(void* memory, size_t size, int device, cudaStream_t stream) { cudaFree(memory); }
"""

TRAIN = """
    import sys, torch
    if sys.argv[1:]:
        allocator = torch.cuda.memory.CUDAPluggableAllocator(sys.argv[1], "take", "give_back")
        torch.cuda.memory.change_current_allocator(allocator)
    from stepkeeper import Run

    def train(directory, total):
        state = {"w": torch.zeros(300, 500, device="cuda"), "t": torch.zeros(5, 7, device="cuda").T}
        with Run(directory, state, save_every_steps=1) as run:
            for step in run.steps(total):
                for each in state.values():
                    each += 1
                run.log(w=state["w"][0, 0])
        return [each.unique().item() for each in state.values()]

    print(train("run", 3), train("run", 5))
"""


def test_a_pluggable_allocator_saves_and_resumes(tmp_path, run_program):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    (tmp_path / "allocator.cpp").write_text(ALLOCATOR)
    build = ["nvcc", "allocator.cpp", "-shared", "-Xcompiler", "-fPIC", "-o", "allocator.so"]
    subprocess.run(build, cwd=tmp_path, check=True)
    result = run_program(TRAIN, Path(tmp_path, "allocator.so"))
    assert result.stdout.strip() == "[3.0, 3.0] [5.0, 5.0]", result.stderr


@pytest.mark.parametrize("setting", ["backend:cudaMallocAsync", "expandable_segments:True"])
def test_torchs_other_allocators_save_and_resume(setting, run_program, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", setting)
    result = run_program(TRAIN)
    assert result.stdout.strip() == "[3.0, 3.0] [5.0, 5.0]", result.stderr


@pytest.mark.parametrize(
    "allocator", [None, ScopedAllocatorOptions(enable_op=["other"])], ids=["kept", "fresh"]
)
def test_views_are_saved_from_a_gpu_with_no_room_to_gather_them(tmp_path, allocator):
    real = torch.randn(4096, 4096, device="cuda")
    pairs = torch.randn(2048, 2048, dtype=torch.complex128, device="cuda")
    views = {"transposed": real.T, "sliced": real[1::2, 3:], "conjugate": pairs.conj(), "wide": pairs.T}
    views |= {"negative": pairs.conj().imag, "whole": real}
    torch.cuda.empty_cache()
    with Checkpointer(tmp_path, allocator=allocator) as checkpointer:
        torch.cuda.set_per_process_memory_fraction(
            torch.cuda.memory_reserved() / torch.cuda.mem_get_info()[1]
        )
        try:
            checkpointer.save(1, views)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        checkpointer.restore(restored := dict.fromkeys(views))
    assert [name for name, view in views.items() if not torch.equal(restored[name], view)] == []


def test_a_save_changes_streams_only_while_their_own_gpu_is_current(tmp_path, monkeypatch):
    """With one GPU this shows the guard. With several, leaving a stream would open a context on the first."""
    guards, unguarded, plain = [], [], torch.cuda.set_stream

    class Guard(torch.cuda.device):
        def __enter__(self):
            guards.append(self.idx)
            return super().__enter__()

        def __exit__(self, *error):
            guards.pop()
            return super().__exit__(*error)

    def set_stream(stream):
        unguarded.append(guards[-1:] != [stream.device.index])
        plain(stream)

    with Checkpointer(tmp_path) as checkpointer:
        monkeypatch.setattr(torch.cuda, "device", Guard)
        monkeypatch.setattr(torch.cuda, "set_stream", set_stream)
        checkpointer._manager.snapshot(1, {"w": torch.ones(9, device="cuda")}, None)
        monkeypatch.undo()
    assert unguarded == [False, False]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_run_on_the_second_gpu_leaves_the_first_alone(run_program):
    result = run_program("""
        import torch
        from stepkeeper import Run
        with Run("run", {"w": (w := torch.zeros(9, device="cuda:1"))}, save_every_steps=1) as run:
            for _ in run.steps(2):
                run.log(w=w.add_(1)[0])
        print(torch._C._cuda_hasPrimaryContext(0))
    """)
    assert result.stdout.strip() == "False", result.stderr
