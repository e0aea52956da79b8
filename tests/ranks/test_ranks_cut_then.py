"""A `then` that a kill cuts short, on a rank other than the one that speaks."""

import pytest
from ranks_launcher import Launch

pytest.importorskip("torch")

KILLED = """
import os, signal, sys, threading
import torch.distributed as dist
from stepkeeper import Run

dist.init_process_group("gloo")
folder, stuck_rank = sys.argv[1], int(sys.argv[2])
may_end = threading.Event()
with Run(folder, {"w": 0}, save_every_steps=2) as run:
    run.every(lambda step: step, steps=4, name="export", then=lambda step: may_end.wait())
    is_first_attempt = run.step == 0
    for step in run.steps(6):
        if step == 5 and is_first_attempt:
            if dist.get_rank() != stuck_rank:
                may_end.set()
                run._training.boundary.jobs.users["export"].then.done.wait()
            run._training.saver.wait(None)
            run._training.recorder._journal.write_totals()
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
dist.destroy_process_group()
"""


@pytest.mark.parametrize("stuck_rank", [1, -1])
def test_the_resume_names_the_rank_unless_all_had_finished(tmp_path, stuck_rank):
    (script := tmp_path / "train.py").write_text(KILLED)
    for _ in range(2):
        with Launch(tmp_path, script=[script, tmp_path / "run", stuck_rank]) as launch:
            launch.wait()
    assert launch.launchers[0].returncode == 0, launch.output
    named = [line for line in launch.output.splitlines() if "`then`" in line]
    expected = "stepkeeper: the `then` of job 'export' for step 4 was not seen to finish on rank 1 before"
    assert [line[: len(expected)] for line in named] == [expected] * (stuck_rank == 1)
