"""A run's folder as release 0.1 left it keeps opening. tests/data/run-v1 is `train(folder, stop_at=5)`."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
from click.testing import CliRunner

from stepkeeper import Run
from stepkeeper._cli.commands import main

SAMPLE = Path(__file__).parents[1] / "data" / "run-v1"


def train(folder, stop_at=None):
    random.seed(0)
    state = {"seen": [], "rng": np.random.default_rng(0)}
    with Run(folder, state) as run:
        run.every(lambda step: state["seen"].append(("job", step)), steps=4)
        for _ in run.epochs(2):
            for batch in run.batches(random.sample(range(100), 4)):
                state["seen"].append((batch, random.random(), state["rng"].random()))
                run.log(batch=batch)
                if run.step == stop_at:
                    run.request_stop()
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return state["seen"], [(row["step"], row["batch"]) for row in rows]


def test_a_run_of_format_version_1_resumes_in_mid_epoch_with_its_metrics_and_history(tmp_path):
    old = shutil.copytree(SAMPLE, tmp_path / "old")
    assert train(old) == train(tmp_path / "whole")
    status = json.loads(CliRunner().invoke(main, ["status", str(old), "--json"]).stdout)
    assert (status["step"], status["checkpoints"]) == (8, [6, 8])
    assert len(json.loads((old / "stats" / "history.json").read_text())["attempts"]) == 1


def test_so_does_a_fork_of_it(tmp_path):
    CliRunner().invoke(main, ["fork", str(shutil.copytree(SAMPLE, tmp_path / "old")), str(tmp_path / "new")])
    assert (tmp_path / "new" / "checkpoints" / "step-6").exists()
    assert train(tmp_path / "new") == train(tmp_path / "whole")
