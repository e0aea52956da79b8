"""Each example, run as a process, ends on the same bits whether or not it was preempted."""

import hashlib
import re
import shutil
import signal
import textwrap
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from warm_support import BASIC, DIGITS, JAX_CACHE, extended, run_warm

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
def both_ways(tmp_path):
    """Run an example to its end, and again with stops. Check their bits, and return the last output."""
    (launcher := tmp_path / "launcher.py").write_text(textwrap.dedent(LAUNCHER))

    def run(script, options, stops, names, template):
        def attempt(folder, start, stop):
            arguments = [launcher, stop or -1, EXAMPLES / script, "--directory", folder, *options.split()]
            ended = run_warm(template, arguments, cwd=tmp_path)
            stdout, stderr = ended.stdout, ended.stderr
            assert ended.returncode == (128 + signal.SIGTERM if stop else 0), stderr
            assert not re.search("stepkeeper: .*(exact|neither saved|not as it was|fits)", stderr)
            assert f"starting at step {start}\n" in stdout
            return stdout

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
        if not find_spec(module):  # only the example has to import it
            pytest.skip(f"{module} is not installed")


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
    output = both_ways("pytorch_digits.py", "--epochs 3", [60], ["model", "optimizer"], DIGITS)
    assert accuracy(output) > 90


def test_ignite_through_end_step(both_ways):
    needs("sklearn", "ignite", "torchdata")
    stops = [43, 60]  # 43 end an epoch
    template = extended(DIGITS, "ignite.engine", "torchdata.stateful_dataloader")
    output = both_ways("ignite_digits.py", "--epochs 3", stops, ["model", "optimizer"], template)
    assert accuracy(output) > 90


def test_jax_with_optax(both_ways):
    needs("sklearn", "optax")
    template = extended(BASIC, *JAX_CACHE, "optax", "sklearn.datasets", "sklearn.model_selection")
    output = both_ways("jax_digits.py", "--epochs 3", [60], ["params", "moments", "key"], template)
    assert accuracy(output) > 90


@pytest.mark.timeout(600)  # the first run downloads the model
def test_fine_tuning_stops_early_and_keeps_the_best(both_ways, tmp_path, monkeypatch):
    needs("torch", "transformers")
    monkeypatch.delenv("RES_OPTIONS")  # the hub is found by its name
    template = extended(
        DIGITS,
        "HF_HUB_ETAG_TIMEOUT=300",  # a vast one can overflow the hub's client
        "transformers.models.gpt2.modeling_gpt2",
        "transformers.models.auto.modeling_auto",
        "transformers.models.auto.tokenization_auto",
    )
    (tmp_path / "text.txt").write_text(topics["assignment"][:600], encoding="utf-8")
    options = (
        "--text text.txt --blocks 1 --length 16 --batch-size 2 --accumulate 2 --epochs 12 "
        "--learning-rate 3e-3 --validate-every 2 --patience 2"
    )
    output = both_ways("finetune_gpt2.py", options, [3], ["model", "optimizer"], template)
    best = int(re.search(r"the best checkpoint is that of step (\d+)", output)[1])
    for folder in ("whole", "preempted"):
        assert Checkpointer(tmp_path / folder / "checkpoints").steps() == [best, best + 4]
        shutil.rmtree(tmp_path / folder)  # 160 MB, which pytest would keep
