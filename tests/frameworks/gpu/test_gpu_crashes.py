import pytest
from gpu_support import needs_gpu

pytestmark = needs_gpu

TRAINS = """
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    was_imported = "torch" in sys.modules
    import torch
    from crash_support import await_background, snapshot_after_step, snapshot_only_on_request
    from stepkeeper import Run

    def train(folder, dies_at=None):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(1000, 1000), torch.nn.Dropout()).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        with Run(folder, {{"model": model, "optimizer": optimizer}}, progress=False) as run:
            first = run.step
            for step in run.steps(12):
                model(torch.randn(8, 1000, device="cuda")).square().mean().backward()
                optimizer.step(), optimizer.zero_grad()
                await_background(run)
                if step == dies_at:
                    slots = run._open.checkpoints._slots._both()
                    print([each.arena._downloader._pinned.is_pinned for each in slots], flush=True)
                    {death}
                if step % 3 == 2:
                    snapshot_after_step(run)
        return first, model[0].weight

    snapshot_only_on_request()
    first, resumed = train("run", dies_at=10 if attempt == 1 else None)
    print(was_imported, first, torch.equal(resumed, train("unbroken")[1]))
"""


@pytest.mark.parametrize(
    "death", ["os.kill(os.getpid(), signal.SIGKILL)", "model[0].bias[torch.tensor([10**6]).cuda()].item()"]
)
def test_a_kill_or_a_failed_kernel_costs_the_steps_since_the_snapshot(launches, death):
    result = launches.run(TRAINS.format(death=death))
    assert result.stdout.splitlines() == ["[True, True]", "True 9 True"], result.stderr
