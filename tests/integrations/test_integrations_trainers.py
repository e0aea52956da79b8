"""The callbacks, each with its real trainer, in real processes."""

import importlib.util
import signal

import pytest
from attempts import starter
from cli_support import command, rows_of, status_of
from warm_support import KERAS, TRAINERS

TEMPLATES = {"lightning": TRAINERS, "transformers": TRAINERS, "keras": KERAS["torch"]}


def starter_of(name, template):
    if not importlib.util.find_spec(name):
        pytest.skip(f"needs {name}")
    return starter(f"with_{name}.py", template)


def noted(folder, name):
    """Since it was asked last."""
    path = folder / f"{name}.txt"
    lines = path.read_text().splitlines() if path.exists() else []
    path.unlink(missing_ok=True)
    return lines


def steps_in(folder):
    return list(map(int, noted(folder, "steps")))


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_trainer_through_every_kind_of_ending(tmp_path, tmp_path_factory, name):
    start = starter_of(name, TEMPLATES[name])
    check_signals_and_kills(start, tmp_path, name)
    check_limits_and_errors(start, tmp_path_factory.mktemp("limits"), name)
    check_early_stopping(start, tmp_path_factory.mktemp("choosy"), name)
    if name == "lightning":
        check_two_ranks_stop_together(start, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("backend", ["jax", "tensorflow"])
def test_keras_on_its_other_back_ends(tmp_path, backend):
    if not importlib.util.find_spec(backend):
        pytest.skip(f"needs {backend}")
    check_signals_and_kills(starter_of("keras", KERAS[backend]), tmp_path, "keras")
    assert set(noted(tmp_path, "backend")) == {backend}


def check_signals_and_kills(start, folder, name):
    """The checkpoints fall at the ends of epochs, from where each of the trainers resumes exactly."""
    (unbroken := folder / "unbroken").mkdir()
    assert start(unbroken, mishaps={}).status == 0

    ended = start(folder, mishaps={3: "SIGTERM"})
    assert (ended.status, steps_in(folder)) == (128 + signal.SIGTERM, [0, 1, 2, 3]), ended.output
    assert "stopped by SIGTERM; the trainer has saved step 4 in " in ended.output
    assert "4, the trainer's own" in command("status", folder / "run").stdout

    ended = start(folder, mishaps={7: "save", 10: "SIGKILL"})
    assert (ended.status, steps_in(folder)) == (-signal.SIGKILL, [4, 5, 6, 7, 8, 9, 10]), ended.output
    assert [status_of(folder / "run")[key] for key in ("state", "trainer_step")] == ["killed", 8]

    ended = start(folder, mishaps={})
    assert (ended.status, steps_in(folder)) == (0, [8, 9, 10, 11]), ended.output
    assert noted(folder, "result") == noted(unbroken, "result")
    status = status_of(folder / "run")
    assert [(each["first_step"], each["ending"]["kind"]) for each in status["attempts"]] == [
        (0, "signal"),
        (4, "killed"),
        (8, "finished"),
    ]
    losses = [[(row["step"], row["loss"]) for row in rows_of(each / "run")] for each in (folder, unbroken)]
    assert losses[0] == losses[1]
    assert losses[0][-1][0] == status["step"] == 12
    if name == "lightning":
        assert [row["step"] for row in rows_of(folder / "run") if "val_loss" in row] == [4, 8, 12]
    assert command("report", folder / "run", "-o", folder / "report.html").exit_code == 0

    ended = start(folder, mishaps={}, rate=0.5)
    assert (ended.status, steps_in(folder)) == (0, []), ended.output
    assert "nothing to do" in ended.output
    assert "ignores this edit: learning rate" in ended.output
    assert status_of(folder / "run")["metrics"] == status["metrics"]
    assert "the trainer's own" in command("export", folder / "run").stderr


def check_limits_and_errors(start, folder, name):
    ended = start(folder, mishaps={1: "error"})
    assert (ended.status, status_of(folder / "run")["ending"]["detail"]) == (1, "ZeroDivisionError"), (
        ended.output
    )
    assert "nothing is saved" in ended.output
    steps_in(folder)

    ended = start(folder, mishaps={0: "slow"}, time_limit_secs=0.01)
    assert (ended.status, len(steps_in(folder)) < 2) == (75, True), ended.output
    step = status_of(folder / "run")["trainer_step"]

    ended = start(folder, mishaps={2: "SIGINT"})
    assert (ended.status in (130, -signal.SIGINT), steps_in(folder)) == (True, [*range(step, 3)]), (
        ended.output
    )
    if name != "keras":
        ended = start(folder, mishaps={}, resumes=False)
        assert (ended.status, steps_in(folder)) == (1, [])
        assert "=callback.last_checkpoint" in ended.output


def check_early_stopping(start, folder, name):
    """A stop at a step that is validated changes nothing, and neither does a start after the end."""
    (unbroken := folder / "unbroken").mkdir()
    start(unbroken, mishaps={}, is_choosy=True)
    ended = [start(folder, mishaps=each, is_choosy=True) for each in ({3: "SIGTERM"}, {}, {})]
    assert [each.status for each in ended] == [128 + signal.SIGTERM, 0, 0], ended
    assert noted(folder, "result") == noted(unbroken, "result") * 2
    assert (
        status_of(folder / "run")["step"]
        == status_of(unbroken / "run")["step"]
        == (8 if name == "keras" else 6)
    )


def check_two_ranks_stop_together(start, folder):
    ended = start(folder, mishaps={1: "SIGTERM"}, ranks=2)
    stopped = status_of(folder / "run")
    assert [each["ending"]["kind"] for each in stopped["ranks"]] == ["signal"] * 2, ended.output
    assert start(folder, mishaps={}, ranks=2).status == 0
    last = status_of(folder / "run")["attempts"][-1]
    assert (last["first_step"], last["last_step"]) == (stopped["trainer_step"], 12)
