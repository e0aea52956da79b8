import json
import shutil
import socket

import pytest
from cli_support import command, rows_of, status_of
from warm_support import TORCH, run_warm

pytest.importorskip("torch")

# Rank 1 is slow, each time in another place. Rank 0 waits for it in a collective, inside its own step.
PROGRAM = """
import contextlib, time
import torch.distributed as dist
from stepkeeper import RankError, Run

dist.init_process_group("gloo")
rank = dist.get_rank()

for slow_in in ("data", "forward", "optimizer", "job", "no span"):
    def work(place):
        time.sleep(0.04 if place == slow_in and rank == 1 else 0)

    with Run(slow_in, progress=slow_in == "data") as run:
        if slow_in == "job":
            run.every(lambda step: work("job"), steps=1, name="job", rank=1)
        for _ in run.batches(work("data") for _ in range(12)):
            with run.span("forward"):
                work("forward")
            work("no span")
            dist.barrier() if slow_in == "no span" else run.span("backward")(dist.barrier)()
            with run.span("optimizer"):
                work("optimizer")
            run.log(rank=rank)

with contextlib.suppress(ValueError, RankError), Run("failed") as run:
    for step in run.steps():
        time.sleep(0.01)
        if step == 3 and rank == 1:
            raise ValueError("bad batch")

with contextlib.suppress(ValueError, RuntimeError), Run("failed in a collective") as run:
    for step in run.steps():
        if step == 3 and rank == 1:
            raise ValueError("bad batch")
        dist.barrier()  # on rank 0 it fails, once rank 1 has gone
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "train.py").write_text(PROGRAM)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    arguments = [*torchrun.split(), "--start-method=fork", "--run-path", "train.py"]
    result = run_warm(TORCH, arguments, cwd=folder, text=False)
    assert result.returncode == 0, result.stderr.decode()
    (folder / "stderr").write_bytes(result.stderr)
    return folder


def test_there_is_one_bar_and_one_stream_of_metrics(runs):
    lines = (runs / "stderr").read_bytes().split(b"\n")
    assert sum(b"\rstep 12 " in line for line in lines) == 1
    assert rows_of(runs / "data") == [{"step": step, "rank": 0} for step in range(12)]


@pytest.mark.parametrize("place", ["data", "forward", "optimizer", "job"])
def test_the_slowest_is_the_rank_that_works_not_the_one_that_waits(runs, place):
    status = status_of(runs / place)
    assert [(rank["rank"], rank["last_step"]) for rank in status["ranks"]] == [(0, 12), (1, 12)]
    assert status["slowest"]["rank"] == 1
    assert repr(place) in status["slowest"]["why"]


def test_no_rank_is_blamed_where_the_records_cannot_tell(runs):
    slowest = status_of(runs / "no span")["slowest"]
    assert slowest["rank"] is None
    assert "put a span" in slowest["why"]


def test_status_report_and_trace_cover_every_rank(runs, tmp_path):
    assert "rank 1 is the slowest" in command("status", runs / "data").stdout
    command("report", runs / "data", "-o", tmp_path / "r.html")
    assert "rank 1 is the slowest" in (tmp_path / "r.html").read_text()
    command("trace", runs / "data", "-o", tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    processes = [event["args"]["name"] for event in events if event["name"] == "process_name"]
    assert processes == ["rank 0 /device:CPU:0", "rank 1 (slowest) /device:CPU:0"]
    assert sum(event["name"] == "step" for event in events) == 24


@pytest.mark.parametrize("folder", ["failed", "failed in a collective"])
def test_status_leads_with_the_rank_that_failed_and_not_with_its_echo(runs, folder):
    state = command("status", runs / folder).stdout.splitlines()[0]
    assert state.split(maxsplit=1)[1].startswith("rank 1 failed: ValueError: bad batch; ")


def test_status_leads_with_that_rank_although_rank_0_was_killed_before_it_could_say(runs, tmp_path):
    totals = shutil.copytree(runs / "failed", tmp_path / "run") / "stats/attempt-1/rank-0.json"
    record = json.loads(totals.read_text())
    record["attempt"]["ending"] = None
    totals.write_text(json.dumps(record))
    assert (
        status_of(tmp_path / "run")["ending"]["detail"] == "RankError: rank 1 failed: ValueError: bad batch"
    )
