import subprocess
import sys
import textwrap

import pytest
from gpu_support import needs_gpu, torch

from stepkeeper import Run

pytestmark = needs_gpu


def train(directory, kind, stop_at=None):
    """Twelve steps with dropout and random batches, built anew as a restarted program would."""
    torch.manual_seed(0)
    dtype = torch.bfloat16 if kind == "bfloat16" else torch.float32
    layers = torch.nn.Linear(32, 64), torch.nn.Dropout(), torch.nn.GELU(), torch.nn.Linear(64, 1)
    model = torch.nn.Sequential(*layers).to("cuda", dtype)
    options = {"fused": kind in ("fused", "scaler"), "capturable": kind in ("capturable", "graph")}
    rate = torch.tensor(0.01, device="cuda") if options["capturable"] else 0.01
    optimizer = torch.optim.AdamW(model.parameters(), rate, **options)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)
    scaler = torch.amp.GradScaler(init_scale=2.0**17, growth_interval=3, enabled=kind == "scaler")
    forward = torch.compile(model) if kind == "compile" else model

    def step():
        with torch.autocast("cuda", enabled=kind == "scaler"):
            loss = forward(torch.randn(16, 32, device="cuda", dtype=dtype)).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    step = captured(step) if kind == "graph" else step
    state = {"model": forward, "optimizer": optimizer, "schedule": schedule, "scaler": scaler}
    with Run(directory, state, progress=False) as run:
        if stop_at:  # its draws must change nothing
            run.every(lambda _: torch.rand(9, device="cuda"), seconds=0)
        for number in run.steps(12):
            step()
            schedule.step()
            if number + 1 == stop_at:
                run.request_stop()
    return (
        [each.tolist() for each in model.parameters()],
        scaler.state_dict(),
        torch.cuda.get_rng_state().tolist(),
    )


def captured(step):
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("kind", ["plain", "bfloat16", "fused", "scaler", "capturable", "graph", "compile"])
def test_a_resumed_run_is_bit_for_bit_the_uninterrupted_one(kind, tmp_path):
    whole = train(tmp_path / "whole", kind)
    assert train(tmp_path / "cut", kind, stop_at=5) != whole
    assert train(tmp_path / "cut", kind) == whole


LATE_CUDA = """
    import sys, torch
    from stepkeeper import Run
    directory, first_use, stop_at = sys.argv[1], sys.argv[2], int(sys.argv[3])
    torch.manual_seed(7)
    def draw(place):
        return torch.rand(1, device="cuda").item() if place in (first_use, "step") else 0
    with Run(directory, {"draws": []}) as run:
        assert not torch.cuda.is_initialized()
        if stop_at < 0:  # saves again with CUDA still asleep
            run.save()
            run.request_stop()
        above = draw("entry")
        for epoch in run.epochs(2):
            shift = draw("epoch")
            for _ in run.batches(range(3)):
                run.state["draws"].append((above, shift, draw("step")))
                if run.step + 1 == stop_at:
                    run.request_stop()
    print(run.state["draws"])
"""


@pytest.mark.parametrize("first_use", ["entry", "epoch", "step"])
def test_random_state_resumes_when_cuda_begins_inside_the_run(first_use, run_program):
    whole, *_, resumed = results = [
        run_program(LATE_CUDA, directory, first_use, stop_at)
        for directory, stop_at in [("whole", 0), ("cut", 2), ("cut", -1), ("cut", 0)]
    ]
    assert [result.returncode for result in results] == [0] * 4, [result.stderr for result in results]
    assert resumed.stdout == whole.stdout != results[1].stdout


@pytest.mark.parametrize("begins", ["before", "after"])
def test_the_stream_of_a_gpu_that_the_machine_lacks_goes_to_its_only_one(begins, run_program):
    source = """
        import os, sys
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        import torch
        from stepkeeper._frameworks.torch._device_random import ON_DEVICES

        def draw():
            return torch.rand(4, device="cuda").tolist()

        if sys.argv[1] == "first":
            torch.cuda.init()
            fresh = ON_DEVICES["cuda"].get_state()
            draw()
            torch.save(torch.cat([fresh, ON_DEVICES["cuda"].get_state(), fresh]), "rows")
        else:
            if sys.argv[1] == "before":
                draw()
            ON_DEVICES["cuda"].set_state(torch.load("rows"))
        print(draw())
    """
    first, second = run_program(source, "first"), run_program(source, begins)
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert first.stdout == second.stdout


def test_one_nccl_rank_under_torchrun_resumes_exactly(tmp_path):
    (tmp_path / "train.py").write_text(
        textwrap.dedent("""
            import torch
            from stepkeeper import Run
            torch.distributed.init_process_group("nccl", device_id=torch.device("cuda", 0))
            def train(directory, total):
                torch.manual_seed(0)
                model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).cuda())
                optimizer = torch.optim.Adam(model.parameters())
                with Run(directory, {"model": model, "optimizer": optimizer}, save_every_steps=2) as run:
                    for _ in run.steps(total):
                        optimizer.zero_grad()
                        model(torch.randn(4, 8, device="cuda")).square().sum().backward()
                        optimizer.step()
                return model.module.weight.tolist()
            whole = train("whole", 8)
            print(train("cut", 3) != whole, train("cut", 8) == whole)
            torch.distributed.destroy_process_group()
        """)
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [*torchrun, "train.py"], cwd=tmp_path, capture_output=True, text=True, timeout=100
    )
    assert (result.returncode, result.stdout.split()[-2:]) == (0, ["True", "True"]), result.stderr


RECURRENT = """
import torch
from stepkeeper import Run

torch.manual_seed(0)
model = torch.nn.GRUCell(4, 4).cuda()
optimizer = torch.optim.Adam(model.parameters())
loader = torch.utils.data.DataLoader(torch.randn(12, 4), 2, shuffle=True, num_workers=1)
hidden = torch.zeros(2, 4, device="cuda")
with Run("unused", {"model": model, "optimizer": optimizer}) as run:
    for epoch in run.epochs(2):
        for batch in run.batches(loader):
            hidden = model(torch.nn.functional.dropout(batch.cuda()), hidden.detach())
            hidden.square().sum().backward()
            if run.step % 4 == 3:
                optimizer.step()
                optimizer.zero_grad()
"""


@pytest.mark.timeout(300)
def test_check_proves_a_carried_variable_and_waiting_gradients_exact(tmp_path):
    (tmp_path / "train.py").write_text(RECURRENT)
    command = [sys.executable, "-m", "stepkeeper", "check", "train.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
