"""The sinks, each with its real library, offline."""

import http.server
import importlib.util
import json
import random
import signal
import threading

import pytest
from attempts import starter
from offline_support import offline_variables
from warm_support import BASIC, OFFLINE, extended

from stepkeeper import Run
from stepkeeper._run import _attempt

EXPECTED = [(step, step / 2) for step in range(12)]


@pytest.fixture
def start(tmp_path_factory, monkeypatch):
    if not all(map(importlib.util.find_spec, ["mlflow", "wandb"])):
        pytest.skip("needs mlflow and wandb")
    home = tmp_path_factory.mktemp("home")
    for name, value in offline_variables(home).items():
        monkeypatch.setenv(name, value)
    return starter("with_trackers.py", extended(BASIC, *OFFLINE, "mlflow", "wandb"))


def train_with_mishaps(start, folder, tracker):
    """The kill loses steps that the tracker has had."""
    for mishaps, status in ({2: "SIGTERM"}, 128 + signal.SIGTERM), ({7: "SIGKILL"}, -signal.SIGKILL), ({}, 0):
        ended = start(folder, tracker=tracker, mishaps=mishaps)
        assert ended.status == status, ended.output
        assert "could not send" not in ended.output
    (plain := folder / "plain").mkdir()
    start(plain, tracker=None, mishaps={})
    assert (folder / "result.txt").read_text() == (plain / "result.txt").read_text(), "it drew random numbers"


def test_mlflow_has_one_run_with_each_step_once(start, tmp_path):
    import mlflow

    train_with_mishaps(start, tmp_path, "mlflow")
    client = mlflow.MlflowClient(str(tmp_path / "mlruns"))
    (run,) = client.search_runs([client.get_experiment_by_name("tests").experiment_id])
    assert (run.info.status, run.info.run_name, run.data.params) == ("FINISHED", "run", {"lr": "0.1"})
    assert [
        (each.step, each.value) for each in client.get_metric_history(run.info.run_id, "loss")
    ] == EXPECTED
    assert run.data.metrics["top_1"] == 11


def test_wandb_has_one_run_with_each_step_once(start, tmp_path):
    from stepkeeper.integrations._wandb_log import history_in

    train_with_mishaps(start, tmp_path, "wandb")
    logs = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len({each.name for each in logs}) == 1
    histories = [each for log in logs for each in history_in(log)]
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in each.item}
        for each in histories
    ]
    assert [(row["_step"], row["loss"]) for row in rows] == EXPECTED


def test_a_tracker_whose_server_fails_leaves_trainings_random_numbers_alone(tmp_path, monkeypatch):
    """MLflow draws a pause before each retry from the third try on."""
    pytest.importorskip("mlflow")
    from stepkeeper.integrations import MlflowSink

    for name, value in (offline_variables(tmp_path) | {"MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(_attempt, "_LAST_WORDS_SECS", 0.1)
    requests = threading.Semaphore(0)

    class Overloaded(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(503)
            requests.release()

    with http.server.HTTPServer(("127.0.0.1", 0), Overloaded) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with Run(sinks=[MlflowSink(tracking_uri=f"http://127.0.0.1:{server.server_port}")]) as run:
            before = random.getstate()
            for _ in run.steps(4):
                assert requests.acquire(timeout=60)
            assert random.getstate() == before
        server.shutdown()
