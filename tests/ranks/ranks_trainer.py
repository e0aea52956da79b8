"""A small DDP or FSDP2 training program that reports what happens to each rank. Takes options as JSON."""

import faulthandler
import hashlib
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from stepkeeper import Run

sys.path.insert(0, str(Path(__file__).parents[1]))

from crash_support import await_background, snapshot_after_step, snapshot_only_on_request

OPTIONS = json.loads(sys.argv[1])
RANK = int(os.environ["RANK"])


def report(kind, **fields):
    with open(OPTIONS["events"], "a") as file:
        file.write(json.dumps({"kind": kind, "rank": RANK, "pid": os.getpid(), **fields}) + "\n")


def digest(tensors):
    whole = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in tensors)
    return hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in whole)).hexdigest()


def build():
    torch.manual_seed(0)
    width = OPTIONS.get("width", 7)
    layers = [
        torch.nn.Linear(5, width),
        torch.nn.Dropout(0.3),
        torch.nn.Linear(width, width),
        torch.nn.Linear(width, 1),
    ]
    model = torch.nn.Sequential(*layers)
    data = TensorDataset(torch.randn(48, 5), torch.randn(48, 1))
    if OPTIONS.get("parallel") == "fsdp":
        from torch.distributed.fsdp import fully_shard

        fully_shard(model)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(100 + RANK)
    return (
        model,
        torch.optim.Adam(model.parameters(), 0.01),
        DataLoader(data, 4, sampler=DistributedSampler(data)),
    )


def misbehave(run, place):
    """OPTIONS["fault"] is [rank, place, step, what], and strikes once per folder."""
    *where, what = OPTIONS.get("fault", [None])
    struck = Path(OPTIONS["folder"], "struck")
    if where != [RANK, place, run.step] or struck.exists():
        return
    struck.touch()
    report("struck")
    if what == "raise":
        raise ValueError("bad batch")
    if what == "hang":
        threading.Event().wait()
    getattr(run, what)() if hasattr(run, what) else os.kill(os.getpid(), getattr(signal, what))


def train(run, model, optimizer, loader):
    def evaluate(step):
        dist.all_reduce(torch.ones(1))
        run.state["evaluated"].append(step)
        misbehave(run, "job")

    run.every(evaluate, steps=5)
    run.every(lambda step: dist.barrier(), seconds=0.05, name="timed")
    run.every(lambda step: run.log(score=-abs(step - 8)), steps=4, rank=0, name="score")
    if saves_at := OPTIONS.get("saves_at"):
        run.every(lambda step: step in saves_at and run.save(), steps=1, name="save")
    report("started", step=run.step)
    for _ in run.epochs(OPTIONS.get("epochs", 3)):
        if "accumulate" in OPTIONS:
            optimizer.param_groups[0]["lr"] *= 0.5
        for x, y in run.batches(loader):
            loss = (model(x) - y).square().mean()
            if run.step == OPTIONS.get("snapshot_at"):
                snapshot_after_step(run)
            if "snapshot_at" in OPTIONS:
                time.sleep(0.02)  # so that the meeting for it is called within a few steps
                await_background(run)
            misbehave(run, "step")
            loss.backward()
            if (run.step + 1) % OPTIONS.get("accumulate", 1) == 0:
                optimizer.step()
                optimizer.zero_grad()
            run.state["own"] += loss.detach()
            time.sleep(OPTIONS.get("pause", 0))
    report("trained")


def main():
    snapshot_only_on_request()
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    # torchrun keeps the store over a restart, and gloo would read the last attempt's addresses.
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=RANK, world_size=int(os.environ["WORLD_SIZE"]))
    model, optimizer, loader = build()
    state = {"model": model, "optimizer": optimizer, "own": torch.tensor(float(RANK)), "evaluated": []}
    directory = Path(OPTIONS["folder"], f"run-{RANK}" if OPTIONS.get("unshared") else "run")
    run = Run(OPTIONS.get("url", directory), state, progress=False, **OPTIONS.get("run", {}))
    # Once one rank has exited, the launcher signals the others, which may not have reported yet.
    signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        with run:
            train(run, model, optimizer, loader)
    except BaseException as error:
        notes = getattr(error, "__notes__", [])
        report("ended", step=run.step, error="\n".join([f"{type(error).__name__}: {error}", *notes]))
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        raise
    moments = [moment for each in optimizer.state.values() for moment in each.values()]
    bits = {
        "model": digest([*model.parameters(), *moments]),
        "own": state["own"].item(),
        "evaluated": state["evaluated"],
    }
    report("ended", step=run.step, error=None, bits=bits)


faulthandler.dump_traceback_later(200)  # so that a test which gives up on a hang shows where it stood
main()
dist.destroy_process_group()  # after the model is gone, as in examples/ddp.py
