"""Each example, run as a process, ends on the same bits whether or not it was preempted."""

import hashlib
import re
import shutil
import signal
from pathlib import Path
from pydoc_data.topics import topics

import pytest

from stepkeeper import Checkpointer

EXAMPLES = Path(__file__).parents[2] / "examples"

# Runs an example as `python` would, but has it send itself SIGTERM during a given step. A signal from
# the test could come after so short a run had ended.
LAUNCHER = """
    import os, runpy, signal, sys
    from stepkeeper import Run

    last_step, sys.argv, log = int(sys.argv[1]), sys.argv[2:], Run.log

    def signal_and_log(run, **scalars):
        if "loss" in scalars and run.step + 1 == last_step:
            os.killpg(0, signal.SIGTERM)
        log(run, **scalars)

    Run.log = signal_and_log
    sys.path[0] = os.path.dirname(sys.argv[0])
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture
def both_ways(run_program, tmp_path, monkeypatch):
    """Run an example to its end, and again with stops. Check their bits, and return the last output."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # threads that spin make a busy machine far slower

    def run(script, options, stops, names):
        def attempt(folder, start, stop):
            arguments = stop or -1, EXAMPLES / script, "--directory", folder, *options.split()
            result = run_program(LAUNCHER, *arguments, start_new_session=True, timeout=280)
            assert result.returncode == (128 + signal.SIGTERM if stop else 0), result.stderr
            assert not re.search("stepkeeper: .*(exact|neither saved|not as it was|fits)", result.stderr)
            assert f"starting at step {start}\n" in result.stdout
            return result.stdout

        attempt("whole", 0, None)
        for start, stop in zip([0, *stops], [*stops, None], strict=True):
            output = attempt("preempted", start, stop)
        for name in names:
            assert last_saved(tmp_path / "preempted", name) == last_saved(tmp_path / "whole", name), name
        return output

    return run


def last_saved(directory, name):
    step = Checkpointer(directory / "checkpoints").steps()[-1]
    stored = (directory / f"checkpoints/step-{step}/{name}.safetensors").read_bytes()
    return step, hashlib.sha256(stored).hexdigest()


def accuracy(output):
    return float(re.findall(r"held-out accuracy ([\d.]+)%", output)[-1])


def needs(*modules):
    for module in modules:
        pytest.importorskip(module)


def test_the_demo_is_stopped_and_killed_and_ends_on_the_same_bits(run_program, tmp_path):
    needs("sklearn")
    (tmp_path / "demo/preempted/checkpoints/step-9").mkdir(parents=True)  # as if from an earlier demo
    result = run_program(LAUNCHER, -1, EXAMPLES / "resume.py", "--directory", "demo")
    assert result.returncode == 0, result.stderr
    whole, first, after_sigterm, after_a_kill, after_another = map(
        int, re.findall(r"starting at step (\d+)", result.stdout)
    )
    last = last_saved(tmp_path / "demo/uninterrupted", "weights")
    assert 0 == whole == first < after_sigterm < after_a_kill <= after_another < last[0]
    assert last_saved(tmp_path / "demo/preempted", "weights") == last
    assert "the same bits" in result.stdout
    assert accuracy(result.stdout) > 95


def test_pytorch_with_a_loader_worker(both_ways):
    needs("sklearn", "torch")
    output = both_ways("pytorch_digits.py", "--epochs 3", [60], ["model", "optimizer"])
    assert accuracy(output) > 90


def test_ignite_through_end_step(both_ways):
    needs("sklearn", "ignite", "torchdata")
    output = both_ways("ignite_digits.py", "--epochs 3", [43, 60], ["model", "optimizer"])  # 43 end an epoch
    assert accuracy(output) > 90


def test_jax_with_optax(both_ways):
    needs("sklearn", "optax")
    output = both_ways("jax_digits.py", "--epochs 3", [60], ["params", "moments", "key"])
    assert accuracy(output) > 90


@pytest.mark.timeout(300)  # the first run downloads the model
def test_fine_tuning_stops_early_and_keeps_the_best(both_ways, tmp_path, monkeypatch):
    needs("torch", "transformers")
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "300")  # a vast one can overflow the hub's client
    (tmp_path / "text.txt").write_text(topics["assignment"][:600], encoding="utf-8")
    options = (
        "--text text.txt --blocks 1 --length 16 --batch-size 2 --accumulate 2 --epochs 12 "
        "--learning-rate 3e-3 --validate-every 2 --patience 2"
    )
    output = both_ways("finetune_gpt2.py", options, [3], ["model", "optimizer"])
    best = int(re.search(r"the best checkpoint is that of step (\d+)", output)[1])
    for folder in ("whole", "preempted"):
        assert Checkpointer(tmp_path / folder / "checkpoints").steps() == [best, best + 4]
        shutil.rmtree(tmp_path / folder)  # 160 MB, which pytest would keep
