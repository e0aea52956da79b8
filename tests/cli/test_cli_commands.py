import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cli_support import command, files_of, status_of, strict_json, until

from stepkeeper import Run
from stepkeeper._history import _requests as requests
from stepkeeper._history._folder import RunFolder

DATA = Path(__file__).parents[1] / "data/tensorflow"

ENDLESS = """
    import time
    import numpy as np
    from stepkeeper import Run

    with Run("run", {"weights": np.zeros((2, 3), np.float32)}) as run:
        for step in run.steps():
            run.log(loss=1 / (step + 1))
            time.sleep(0.005)
            if step == 3:
                print(flush=True)
"""


@pytest.fixture
def live(start_program):
    process = start_program(ENDLESS)
    assert process.stdout.readline(), process.stderr.read()
    return process


@pytest.fixture
def ended(tmp_path):
    with Run(tmp_path / "run", {"weights": np.zeros((2, 3), np.float32)}, save_every_steps=2) as run:
        for step in run.steps(4):
            run.log(loss=step)
    return tmp_path / "run"


def read_everything(folder, output):
    assert command("report", folder, "-o", output / "r.html").exit_code == 0
    assert command("trace", folder, "-o", output / "t.json").exit_code == 0
    assert "step" in {event["name"] for event in json.loads((output / "t.json").read_text())["traceEvents"]}
    assert "weights" in command("inspect", folder, "--verify").stdout
    return command("status", folder).stdout


def test_every_command_works_on_a_live_run_and_on_a_killed_one(tmp_path, live):
    folder = tmp_path / "run"
    saved = command("save", folder, "--wait")
    [step] = status_of(folder)["checkpoints"]
    assert f"step {step} is saved" in saved.stdout
    until(lambda: status_of(folder)["step"] > step)
    until(
        lambda: (
            "wrote 1 " not in (said := command("trace", folder, "-o", tmp_path / "t.json").stdout) and said
        )
    )
    assert f"pid {live.pid}" in read_everything(folder, tmp_path)

    live.kill()
    live.wait()
    before = files_of(folder)
    assert "killed" in read_everything(folder, tmp_path)
    status = status_of(folder)
    assert (status["state"], status["lost_steps"]) == ("killed", status["step"] - step)
    assert status["lost_steps"] > 0 < status["parts"]["lost steps"]
    for what in ("save", "stop"):
        result = command(what, folder)
        assert (result.exit_code, result.stdout) == (1, "")
        assert "is not running (killed" in result.stderr
    assert files_of(folder) == before


def test_stop_saves_and_exits_with_130_and_an_old_request_stops_no_later_attempt(tmp_path, live):
    folder = tmp_path / "run"
    token = json.loads((folder / "stats/attempt-1/rank-0.json").read_text())["attempt"]["token"]
    assert "stopped by `stepkeeper stop`" in command("stop", folder, "--wait").stdout
    assert live.wait() == 130
    status = status_of(folder)
    assert (status["checkpoints"], status["ending"]["kind"]) == ([status["step"]], "command")

    with Run(folder, {"weights": np.zeros((2, 3), np.float32)}) as run:
        late = requests.leave_request(RunFolder(folder), "stop", token)
        until(lambda: not late.exists())
        assert len(list(run.steps(run.step + 3))) == 3


@pytest.mark.parametrize(("age", "state"), [(5, "running"), (1000, "silent")])
def test_a_run_on_another_machine_is_judged_by_its_heartbeat(ended, age, state):
    path = ended / "stats/attempt-1/rank-0.json"
    record = json.loads(path.read_text())
    record["attempt"] |= {"host": "elsewhere", "ending": None, "written": record["attempt"]["written"] - age}
    path.write_text(json.dumps(record))
    assert status_of(ended)["state"] == state
    assert command("stop", ended).exit_code == (state == "silent")
    assert len(list((ended / "requests").iterdir())) == 1


def test_inspect_gives_the_signature_and_verify_finds_a_flipped_bit(ended):
    for path, step in ((ended, 4), (ended / "checkpoints", 4), (ended / "checkpoints/step-2", 2)):
        found = strict_json(command("inspect", path, "--json", "--verify").stdout)
        assert (found["step"], found["signature"]["weights"]) == (
            step,
            {"dtype": "float32", "shape": [2, 3]},
        )
    file = next((ended / "checkpoints/step-2").glob("*.safetensors"))
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert command("inspect", ended).exit_code == 0
    result = command("inspect", ended, "--verify")
    assert result.exit_code == 1
    assert "step-2' is damaged" in result.stderr
    assert result.stdout.endswith("every checksum holds in: step-4\n")


def test_a_restart_that_takes_no_step_hides_no_records(ended, tmp_path):
    for _ in range(4):
        with Run(ended, {"weights": np.zeros((2, 3), np.float32)}) as run:
            list(run.steps(4))
    assert "Records of attempt 1" in read_everything(ended, tmp_path)
    assert "those of [1, 5] are" in command("trace", ended, "--attempt", 3).stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_tensorflows_text_from_a_windows_editor_gives_the_same_trace(tmp_path, encoding):
    (tmp_path / "w.pbtxt").write_text((DATA / "step_stats.pbtxt").read_text(), encoding, newline="\r\n")
    assert command("trace", tmp_path / "w.pbtxt", "-o", tmp_path / "a.json").exit_code == 0
    assert command("trace", DATA / "step_stats.pbtxt", "-o", tmp_path / "b.json").exit_code == 0
    assert (tmp_path / "a.json").read_bytes() == (tmp_path / "b.json").read_bytes()


@pytest.mark.parametrize("what", ["status", "report", "trace", "inspect", "save", "stop"])
@pytest.mark.parametrize("name", ["missing\nname", "empty", "file", "junk"])
def test_a_wrong_path_gets_one_line_and_a_failing_status(tmp_path, monkeypatch, what, name):
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    Path("file").write_text("hello")
    Path("junk/stats/attempt-1").mkdir(parents=True)
    Path("junk/stats/attempt-1/rank-0.json").write_text('{"format": "stepkeeper-run", "version": 1}')
    before = files_of(tmp_path)
    result = command(what, name)
    [line] = result.stderr.splitlines()
    assert (result.exit_code, result.stdout) == (1, "")
    assert name.split()[0] in line
    assert files_of(tmp_path) == before


@pytest.mark.parametrize(("what", "output"), [("report", "no/r.html"), ("report", "run"), ("trace", "t.txt")])
def test_a_wrong_output_gets_one_line(ended, tmp_path, what, output):
    result = command(what, ended, "-o", tmp_path / output)
    [line] = result.stderr.splitlines()
    assert result.exit_code == 1
    assert output in line


def test_python_dash_m_is_the_command_and_importing_loads_none_of_its_libraries(ended, run_program):
    text = subprocess.check_output([sys.executable, "-m", "stepkeeper", "status", ended], text=True)
    assert text.split()[:2] == ["state", "finished;"]
    loaded = set(run_program("import sys, stepkeeper; print(*sys.modules)").stdout.split())
    assert "stepkeeper._run" in loaded
    assert not loaded & {"click", "tqdm", "plotly", "filelock", "structlog"}
