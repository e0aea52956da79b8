import signal
from pathlib import Path

import pytest


def example(name):
    return (Path(__file__).parents[2] / "examples" / f"{name}.py").read_text()


def test_the_failing_job_stops_the_trainer_and_shows_its_traceback(run_program):
    result = run_program(example("failing_job"))
    assert result.returncode == 1
    assert result.stdout.splitlines()[-1].startswith("the trainer stopped")
    assert "in write_summary" in result.stderr
    assert result.stderr.endswith("No space left on device: 'summaries.log'\n")


def test_the_pipeline_consumes_every_batch(run_program):
    result = run_program(example("pipeline"))
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("consumed 16000 rows\n")


@pytest.mark.parametrize("line", ["self.batches.put(batch)", "self.rows += len(batch)"])
def test_an_error_at_either_end_of_the_pipeline_wakes_the_other(run_program, line):
    result = run_program(example("pipeline").replace(line, "1 / 0"), timeout=60)
    assert result.stderr.endswith("ZeroDivisionError: division by zero\n")


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_the_async_service_ends_on_its_time_limit_or_a_signal(run_program, start_program, backend):
    result = run_program(example("async_service"), "--backend", backend, "--seconds", 0.3)
    assert (result.returncode, result.stderr) == (0, "")
    assert "train_step" in result.stdout
    process = start_program(example("async_service"), "--backend", backend, "--seconds", 600)
    assert process.stdout.readline().startswith("heartbeat: step")
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 143
