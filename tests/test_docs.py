import re
import textwrap
from pathlib import Path

import pytest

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
def test_the_examples_on_a_page_run_as_one_script(page, run_program):
    result = run_program(SCRIPTS[page])
    assert result.returncode == 0, result.stderr
