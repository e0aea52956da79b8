import json
import time

import pytest
from click.testing import CliRunner
from gpu_support import keep_busy, needs_gpu, torch

from stepkeeper import Run
from stepkeeper._cli.commands import main

pytestmark = needs_gpu


@pytest.mark.parametrize(
    ("data_secs", "host_secs", "gpu_secs", "verdict"),
    [
        (0.03, 0, 0.05, "busy: kernels ran"),  # the host waits for data, but the GPU never does
        (0.04, 0, 0.01, "; waiting for data takes"),
        (0, 0.04, 0.01, "does not launch work fast enough"),
    ],
)
def test_the_status_tells_a_starved_gpu_from_a_busy_one(data_secs, host_secs, gpu_secs, verdict, tmp_path):
    weights = torch.ones(1 << 20, device="cuda")
    with Run(tmp_path, progress=False) as run:
        for _ in run.batches(time.sleep(data_secs) for _ in range(100)):
            time.sleep(host_secs)
            torch.cuda.synchronize()
            keep_busy(gpu_secs)
    assert verdict in CliRunner().invoke(main, ["status", str(tmp_path)]).output
    gpu = json.loads(CliRunner().invoke(main, ["status", str(tmp_path), "--json"]).output)["gpu"]
    assert gpu["busy"] == pytest.approx(1 if gpu_secs > 0.04 else 0.22, abs=0.12)
    assert gpu["peak_bytes"] >= weights.nbytes
