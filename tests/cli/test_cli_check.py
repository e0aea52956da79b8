"""`stepkeeper check` on real processes. tests/exact has its verdicts on many more programs."""

import json
import subprocess
import sys
import textwrap

import pytest
from exact_support import check_script

PROGRAM = """
    import random, sys
    from stepkeeper import Run

    if "--unseeded" not in sys.argv:
        random.seed(0)
    rate, state = 1.0, {"weight": 0.0}
    with Run("real", state, resume=False) as run:
        if "--carry" in sys.argv:
            run.carry("rate")
        for epoch in run.epochs(100):
            for batch in run.batches(range(1000)):
                state["weight"] += rate * random.random()
            rate /= 2
    open("final", "w").close()
"""


def check(folder, source, *arguments):
    (folder / "train.py").write_text(textwrap.dedent(source))
    command = [sys.executable, "-m", "stepkeeper", "check", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_an_exact_program_gets_status_0_and_its_own_files_are_left_alone(tmp_path):
    result = check(tmp_path, PROGRAM, "train.py", "--carry", "--steps", "1")
    assert (result.returncode, result.stdout) == (
        0,
        "exact: 12 steps give the same bits unbroken, and with stops after steps 2, 4, 6\n"
        f"  checked: the run of {tmp_path / 'real'}, each pass cut to 4 batches, "
        "and nothing after its block\n",
    )
    assert [each.name for each in tmp_path.iterdir()] == ["train.py"]


def test_a_difference_gets_status_1_with_its_step_entry_and_cause(tmp_path):
    result = check(tmp_path, PROGRAM, "-m", "train")
    assert result.returncode == 1
    for text in (
        "differs after step 5",
        "entries that differ: weight",
        "the variable rate",
        'run.carry("rate")',
    ):
        assert text in result.stdout


def test_a_program_that_is_not_seeded_gets_status_3(tmp_path):
    result = check(tmp_path, PROGRAM, "--json", "--steps", "6", "train.py", "--unseeded")
    found = json.loads(result.stdout)
    assert (result.returncode, found["result"], found["step"], found["entries"]) == (
        3,
        "unrepeatable",
        1,
        ["weight"],
    )
    assert any("the random stream random is not seeded" in cause for cause in found["causes"])


@pytest.mark.parametrize(
    ("source", "script", "why"),
    [
        ("1 / 0", "train.py", "ZeroDivisionError"),
        ("", "train.py", "took no step"),
        ("", "gone.py", "no script"),
    ],
)
def test_a_program_that_cannot_be_checked_gets_status_2(tmp_path, source, script, why):
    result = check(tmp_path, source, script)
    assert (result.returncode, why in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (
            "run.state['sum'] += random.random() + (run.step == run.first and random.random())",
            "random stream random",
        ),
        ("assert run.first == 0", "the resume fails"),
    ],
)
def test_a_cause_that_no_warning_names_is_found(tmp_path, step, cause):
    lines = [
        "import random, stepkeeper",
        "random.seed(0)",
        "with stepkeeper.Run('real', {'sum': 0}) as run:",
        "    run.first = run.step",
        "    for _ in run.steps(20):",
        f"        {step}",
    ]
    (tmp_path / "train.py").write_text("\n".join(lines))
    verdict = check_script(tmp_path / "train.py", tmp_path / "scratch")
    assert (verdict.result, verdict.step, cause in verdict.causes[0]) == ("differs", 2, True)


def test_an_iterator_that_limit_cuts_into_epochs_is_exact(tmp_path):
    lines = [
        "import itertools, stepkeeper",
        "data = itertools.count()",
        "with stepkeeper.Run('real', {'seen': []}) as run:",
        "    for _ in run.epochs(3):",
        "        for batch in run.batches(data, limit=5):",
        "            run.state['seen'].append(batch)",
    ]
    (tmp_path / "train.py").write_text("\n".join(lines))
    assert check_script(tmp_path / "train.py", tmp_path / "scratch").result == "exact"


def test_a_long_check_also_stops_after_a_late_change_of_phase(tmp_path):
    (script := tmp_path / "train.py").write_text("""
import sys
from stepkeeper import Run

rate, state = 1.0, {"weight": 0.0}
with Run(sys.argv[1], state) as run:
    for epoch in run.epochs(8):
        if epoch == 4:
            rate = 0.5
        for batch in run.batches(range(4)):
            state["weight"] += rate
result = None
""")
    assert check_script(script, tmp_path / "short", steps=12).status == 0
    assert check_script(script, tmp_path / "long", steps=32).status == 1
