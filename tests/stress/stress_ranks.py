"""DDP and FSDP2 under torchrun, signalled at random instants: one step, no hang, the same bits."""

import argparse
import contextlib
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "ranks"))

from ranks_launcher import Launch, train

OPTIONS = {"epochs": 8, "pause": 0.005, "run": {"save_every_steps": 7}}


def signal_once(folder, parallel, rng):
    """One attempt, signalled on one rank or on a launcher. Returns each rank's ending."""
    with Launch(folder, parallel=parallel, nodes=rng.choice([1, 1, 2]), **OPTIONS) as launch:
        pids = [each["pid"] for each in launch.wait_for("started")]
        time.sleep(rng.random() * 0.3)
        if not launch.events("ended"):
            with contextlib.suppress(ProcessLookupError):
                os.kill(
                    rng.choice([*pids, launch.launchers[-1].pid]), rng.choice([signal.SIGTERM, signal.SIGHUP])
                )
        endings = launch.wait_for_exit_of(pids)
    # A SIGHUP after the run has been left meets the default handler, and that rank reports nothing.
    errors = {each["error"] for each in endings}
    if len(launch.events("trained")) == 2 and (len(endings) < 2 or len(errors) > 1):
        return None
    assert len(endings) == 2, launch.output
    assert len({each["step"] for each in endings}) == len(errors) == 1, (endings, launch.output)
    assert endings[0]["error"] is None or endings[0]["error"].startswith("Preempted"), launch.output
    return endings


def stress(runs, seed, kinds=("ddp", "fsdp")):
    """Signal `runs` attempts, each resuming the one before. Returns how many trainings that completed."""
    rng, stops, completed = random.Random(seed), 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        expected = {kind: train(Path(scratch, kind), parallel=kind, **OPTIONS) for kind in kinds}
        while stops < runs:
            parallel, folder, endings = kinds[completed % len(kinds)], Path(scratch, str(completed)), None
            while not endings or endings[0]["error"]:
                if stops < runs:
                    endings = signal_once(folder, parallel, rng)
                    stops += bool(endings and endings[0]["error"])
                else:
                    endings = train(folder, parallel=parallel, **OPTIONS)
            assert [each["bits"] for each in endings] == [each["bits"] for each in expected[parallel]]
            completed += 1
    return completed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    completed = stress(arguments.runs, arguments.seed)
    print(f"{arguments.runs} stops in {completed} trainings: each on one step, no hang, the same bits")
