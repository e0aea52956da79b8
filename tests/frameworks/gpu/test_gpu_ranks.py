import subprocess
import sys
import textwrap

import pytest
from gpu_support import needs_gpu

pytestmark = needs_gpu


def torchrun(folder, ranks, source, *arguments):
    (folder / "train.py").write_text(textwrap.dedent(source))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={ranks}", "train.py", *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stderr


FSDP = """
    import sys, torch
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
    from stepkeeper import Run

    torch.distributed.init_process_group("cpu:gloo,cuda:nccl")
    policy = CPUOffloadPolicy() if sys.argv[1] == "offloaded" else OffloadPolicy()

    def train(directory, total):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4)))
        optimizer = torch.optim.Adam(fully_shard(model, offload_policy=policy).parameters())
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with Run(directory, {"model": model, "optimizer": optimizer}) as run:
            extra = torch.cuda.max_memory_allocated() - max(before, torch.cuda.memory_allocated())
            assert extra < 1 << 20, f"the restore took {extra:,} bytes more than it kept"
            for _ in run.steps(total):
                optimizer.zero_grad()
                model(torch.randn(4, 1024, device="cuda")).square().sum().backward()
                optimizer.step()
        return [each.to_local().cpu() for each in model.parameters()]

    train("cut", 2)
    assert all(map(torch.equal, train("cut", 4), train("whole", 4)))
    torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize("where", ["offloaded", "on the GPU"])
def test_fsdp2_resumes_exactly_with_no_second_copy_on_the_gpu(tmp_path, where):
    torchrun(tmp_path, 1, FSDP, where)


def test_zero_resumes_exactly_on_uneven_batches(tmp_path):
    """Two ranks share the one GPU, which gloo allows."""
    source = """
        import torch
        from torch.distributed.algorithms.join import Join
        from torch.distributed.optim import ZeroRedundancyOptimizer
        from stepkeeper import Run

        torch.distributed.init_process_group("gloo")

        def train(directory, stop_at=None):
            torch.manual_seed(0)
            layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)).cuda()
            model = torch.nn.parallel.DistributedDataParallel(layers)
            optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, fused=True)
            with Run(directory, {"model": model, "optimizer": optimizer}) as run:
                run.every(lambda step: step == stop_at and run.request_stop(), steps=1)
                for _ in run.epochs(2):
                    with Join([model, optimizer]):
                        for _ in run.batches(range(5 - 3 * torch.distributed.get_rank())):
                            optimizer.zero_grad(set_to_none=False)
                            model(torch.randn(4, 8, device="cuda")).square().sum().backward()
                            optimizer.step()
            return [each.tolist() for each in model.parameters()]

        assert train("cut", 3) != train("whole") == train("cut")
        torch.distributed.destroy_process_group()
    """
    torchrun(tmp_path, 2, source)
