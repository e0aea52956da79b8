import contextlib
import importlib.util
import io
import logging
import os
import re
import runpy
import shlex
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pytest
from cli_support import command
from launch_support import LAUNCH
from offline_support import offline_variables

import stepkeeper
from stepkeeper import integrations
from stepkeeper._cli import check

ROOT = Path(__file__).parents[1]
PYTHON_BLOCK = re.compile(r"^([ \t]*)```python[ \t]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
GUIDE = ROOT / "docs" / "guide.md"

SCRIPTS = {
    page.relative_to(ROOT).as_posix(): "\n".join(textwrap.dedent(code) for _, code in blocks)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if page != GUIDE and (blocks := PYTHON_BLOCK.findall(page.read_text(encoding="utf-8")))
}


def test_the_examples_are_found():
    assert "StepStatsCollector" in SCRIPTS["docs/stats.md"]


@pytest.mark.parametrize("page", SCRIPTS)
def test_the_examples_on_a_page_run_as_one_script(page, run_program, request, monkeypatch, tmp_path):
    for module in {"lightning", "transformers", "keras", "wandb", "mlflow"} if "integrations" in page else ():
        if not importlib.util.find_spec(module):
            pytest.skip(f"needs {module}")
    for name, value in offline_variables(tmp_path).items():
        monkeypatch.setenv(name, value)
    if "RUN_URL" in SCRIPTS[page]:
        (store := request.getfixturevalue("s3")).use({"RUN_URL": store.url})
    result = run_program(SCRIPTS[page])
    assert result.returncode == 0, result.stderr
    assert "would not be exact" not in result.stderr
    assert "could not send" not in result.stderr


# Runs the guide's script, with a real signal where the guide asks the reader for one.
INTERRUPTER = """
import os, runpy, signal, sys
import crash_support, stepkeeper

log = stepkeeper.Run.log

def log_and_interrupt(run, **values):
    log(run, **values)
    if run.step == 55 and {signal!r} == "SIGKILL":
        crash_support.snapshot_after_step(run)
    if run.step == 60 and not os.path.exists("interrupted"):
        open("interrupted", "w").close()
        crash_support.await_background(run)
        signal.raise_signal(signal.{signal})

stepkeeper.Run.log = log_and_interrupt
try:
    runpy.run_path("train.py", run_name="__main__")
finally:
    stepkeeper.Run.log = log
"""


def python_here(*arguments, variables=()):
    """As `python` would run it, without the seconds that a new process takes to import torch."""
    output, status = io.StringIO(), 0
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(sys, "argv", list(arguments)),
        mock.patch.object(logging.getLogger("stepkeeper"), "handlers", [logging.StreamHandler(output)]),
        contextlib.redirect_stdout(output),
    ):
        try:
            runpy.run_path(arguments[0], run_name="__main__")
        except SystemExit as ending:
            status = ending.code
        except KeyboardInterrupt:
            output.write("KeyboardInterrupt\n")
    return check.Outcome(status, output.getvalue())


def output_of(line, launches):
    """Of one of the guide's commands, whose comment says what the reader does to it."""
    program, *arguments = shlex.split(line, comments=True)
    for words, name in (("Ctrl-C", "SIGINT"), ("kill -9", "SIGKILL")):
        if words in line:
            Path("interrupted").unlink(missing_ok=True)
            Path("interrupter.py").write_text(INTERRUPTER.format(signal=name))
            arguments[arguments.index("train.py")] = "interrupter.py"
    if program == "python":
        return python_here(*arguments).output
    assert program == "stepkeeper"
    if arguments[0] == "launch":
        result = launches.finish(launches.popen([*LAUNCH, *arguments[1:]]))
        return result.stderr + result.stdout
    return command(*arguments).output


def edited(script, language, block):
    """A diff applies. A Python block is the whole script at first, and later its loop."""
    if language == "python":
        return script.partition("for epoch")[0] + block.replace("default=300", "default=3")
    old, new = (
        "".join(line[1:] for line in block.splitlines(keepends=True) if line[0] != other) for other in "+-"
    )
    assert script.count(old) == 1, old
    return script.replace(old, new)


def without_figures(text):
    return re.sub(r"\d([\d,.]*\d)?(e-\d+)?", "N", text).splitlines()


def test_the_guide_can_be_followed_and_each_run_ends_on_the_same_loss(s3, launches, tmp_path, monkeypatch):
    pytest.importorskip("sklearn")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        check, "python_program", lambda arguments: lambda added: python_here(*arguments, variables=added)
    )
    guide = GUIDE.read_text(encoding="utf-8").replace("s3://my-bucket/digits", s3.url)
    guide = guide.replace("/home/me", str(tmp_path))
    script, results = "", []
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", guide, re.MULTILINE | re.DOTALL):
        if language != "console":
            Path("train.py").write_text(script := edited(script, language, block))
            continue
        for line, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block, re.MULTILINE):
            output = output_of(line, launches)
            assert set(without_figures(shown)) <= set(without_figures(output)), f"{line}\n{output}"
            results += re.findall("best accuracy .*", output)
    assert results == [results[0]] * 4


def test_the_api_reference_has_every_public_name():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "api.md").read_text(encoding="utf-8")))
    classes = [
        getattr(stepkeeper, name)
        for name in ("Run", "Checkpointer", "Coordinator", "LooperThread", "TrainerRun", "Sink")
    ]
    members = {name for each in classes for name in vars(each) if not name.startswith("_")}
    assert {*stepkeeper.__all__, *integrations.__all__, *members} - words == set()


def anchor_of(heading):
    """As GitHub makes it: of a link, only the text counts."""
    return re.sub(r"\]\(.*?\)|[^\w -]", "", heading.lower()).replace(" ", "-")


@pytest.mark.parametrize(
    "page", [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in set(map(anchor_of, headings))


def test_the_architecture_page_names_every_folder_and_nothing_that_is_gone():
    package, text = ROOT / "src/stepkeeper", (ROOT / "docs/architecture.md").read_text()
    for folder in package.iterdir():
        if folder.is_dir() and folder.name != "__pycache__":
            assert f"| `{folder.resolve().name}/` |" in text
    for path in re.findall(r"`(\w+/[\w./]*)`", text):
        assert any((place / path).exists() for place in (ROOT, package, package / "_loop", ROOT / "stats")), (
            path
        )
    source = "".join(path.read_text() for folder in package.iterdir() for path in folder.rglob("*.py"))
    for name in re.findall(r"`([A-Z]\w+)[`.]", text):
        assert re.search(rf"^(class {name}\b|    {name} = )", source, re.MULTILINE), name
