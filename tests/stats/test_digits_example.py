import importlib
import itertools
import json
import threading
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("sklearn")


def test_the_demo_learns_and_every_checkpoint_is_exactly_one_steps_weights(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    digits, model = importlib.import_module("digits"), importlib.import_module("digits_model")
    saved, write, loop = {}, digits.Job.write_checkpoint, digits.LooperThread.loop
    train_step, steps, saved_midway = model.train_step, itertools.count(), threading.Event()

    def write_checkpoint(job):
        write(job)
        with np.load(tmp_path / "checkpoint.npz") as file:
            saved[int(file["step"])] = dict(file)
        if max(saved):
            saved_midway.set()

    def wait_for_a_checkpoint_midway(*args):
        if next(steps) == 2000:
            saved_midway.wait(60)
        return train_step(*args)

    def loop_faster(coord, interval, target, **options):
        return loop(coord, interval and interval / 100, target, **options)

    monkeypatch.setattr(digits.Job, "write_checkpoint", write_checkpoint)
    monkeypatch.setattr(digits.LooperThread, "loop", loop_faster)
    monkeypatch.setattr(digits, "train_step", wait_for_a_checkpoint_midway)
    digits.main(tmp_path, steps=4000)

    assert any(0 < step < 4000 for step in saved)
    (training, held_out), rng = model.load_data(), np.random.default_rng(0)
    weights = model.initial_weights(rng)
    for step in range(1, 4001):
        weights, _ = model.train_step(weights, model.random_batch(training, rng))
        if step in saved:
            np.testing.assert_equal(saved[step], {"step": step, **weights})
    last = json.loads((tmp_path / "summaries.jsonl").read_text().splitlines()[-1])
    assert last["accuracy"] == model.accuracy(saved[4000], held_out) >= 0.95
    rows = [line.split()[:3] for line in capsys.readouterr().out.splitlines()]
    assert ["/device:CPU:0", "train", "4,000"] in rows
    assert ["/device:DISK:0", "write_checkpoint"] in [row[:2] for row in rows]
