import importlib.util
import re
import textwrap
from pathlib import Path

import pytest
from offline_support import offline_variables

import stepkeeper
from stepkeeper import integrations

ROOT = Path(__file__).parents[1]
PYTHON_BLOCK = re.compile(r"^([ \t]*)```python[ \t]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)

SCRIPTS = {
    page.relative_to(ROOT).as_posix(): "\n".join(textwrap.dedent(code) for _, code in blocks)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := PYTHON_BLOCK.findall(page.read_text(encoding="utf-8")))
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


def test_the_api_reference_has_every_public_name():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "api.md").read_text(encoding="utf-8")))
    classes = [
        getattr(stepkeeper, name)
        for name in ("Run", "Checkpointer", "Coordinator", "LooperThread", "TrainerRun", "Sink")
    ]
    members = {name for each in classes for name in vars(each) if not name.startswith("_")}
    assert {*stepkeeper.__all__, *integrations.__all__, *members} - words == set()


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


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
