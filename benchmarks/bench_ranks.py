"""Several ranks: the cost of a step against all-reducing a stop flag, and the load on the store."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from harness import finish, interleave, report


def step_cost() -> None:
    """On each of two ranks under torchrun."""
    import torch
    import torch.distributed as dist

    from stepkeeper import Run

    dist.init_process_group("gloo")
    flag = torch.zeros(1)

    def all_reduced(steps: int = 500) -> float:
        dist.barrier()
        start = time.perf_counter()
        for _ in range(steps):
            dist.all_reduce(flag, dist.ReduceOp.MAX)
            if flag.item():
                break
        return (time.perf_counter() - start) / steps

    with Run(sys.argv[1], {"weights": torch.zeros(1000)}, progress=False) as run:
        run.every(lambda step: None, seconds=600)
        steps = run.steps()

        def ours(count: int = 200_000) -> float:
            dist.barrier()
            start = time.perf_counter()
            for _ in zip(range(count), steps, strict=False):
                pass
            return (time.perf_counter() - start) / count

        times = interleave({"ours": ours, "all_reduce": all_reduced})
    if dist.get_rank() == 0:
        report("a step on 2 ranks", times["ours"], "all-reducing a stop flag", times["all_reduce"], 0.05)
    dist.destroy_process_group()
    finish()


def store_load() -> None:
    """Counted, not timed, on the simulated store that the tests use."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "ranks"))
    from ranks_simulation import operations_for

    threading.stack_size(512 << 10)
    for size in (8, 128, 1024):
        count = operations_for(size, steps=-1, stop=True)
        print(f"store operations to agree on a stop, {size} ranks: {count:,} ({count / size:.1f} per rank)")


if __name__ == "__main__":
    if "RANK" in os.environ:
        step_cost()
    store_load()
    with tempfile.TemporaryDirectory() as directory:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = [*torchrun, "--nproc-per-node=2", __file__, directory]
        sys.exit(subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}).returncode)
