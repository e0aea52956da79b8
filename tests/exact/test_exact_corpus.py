"""Programs in the styles that people write. Each is exact as written, or is told what to paste, and then is.

In `programs/`, a line that ends in `# pasted` is one that the warning asks for. `# pasted over: ...` gives
what stood there before.
"""

import ast
import contextlib
import re
from pathlib import Path

import pytest
from exact_support import Warnings, check_script, freeze_heap, run_script, through_stops

PROGRAMS = sorted((Path(__file__).parent / "programs").glob("*.py"))
PASTED = [each for each in PROGRAMS if "# pasted" in each.read_text()]
# What is named in these changes only what they print.
ONLY_PRINTS = {"helper_functions"}

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def compiled_once(request, tmp_path_factory):
    """JAX would compile a program's step anew at each of its starts."""
    if "jax" not in request.getfixturevalue("script").read_text():
        yield
        return
    config = pytest.importorskip("jax").config
    config.update("jax_persistent_cache_min_compile_time_secs", 0)
    config.update("jax_compilation_cache_dir", str(tmp_path_factory.getbasetemp() / "jax"))
    pytest.importorskip("jax.experimental.compilation_cache.compilation_cache").reset_cache()
    yield
    config.update("jax_compilation_cache_dir", None)


def require_libraries(script):
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            pytest.importorskip(getattr(node, "module", None) or node.names[0].name)
    freeze_heap()


def as_first_written(script, folder):
    source = re.sub(r"(?m)^( *).*  # pasted over: (.*)$", r"\1\2", script.read_text())
    (folder / script.name).write_text(re.sub(r"(?m)^.*  # pasted$", "", source))
    return folder / script.name


def names_in_pasted_lines(script):
    lines = "\n".join(re.findall(r"(?m)^(.*)  # pasted$", script.read_text()))
    keywords = re.findall(r"run\.batch\b|limit=|run\.batches\(zip", script.read_text())
    return [*re.findall(r'"([\w.]+)"', lines), *re.findall(r"(\w+)=", lines), *keywords]


@pytest.mark.parametrize("script", PROGRAMS, ids=lambda each: each.stem)
def test_it_is_exact_at_every_stop_and_gets_no_warning(tmp_path, script):
    require_libraries(script)
    with Warnings() as said:
        unbroken = run_script(script, tmp_path / "unbroken")
        assert through_stops(lambda: run_script(script, tmp_path / "stopped")) == unbroken
        verdict = check_script(script, tmp_path / "check")
    assert said == []
    assert (verdict.result, verdict.warning) == ("exact", []), verdict
    assert not (tmp_path / "check" / "real").exists()


@pytest.mark.parametrize("script", PASTED, ids=lambda each: each.stem)
def test_as_first_written_it_is_told_what_to_paste_in_one_warning(tmp_path, script):
    require_libraries(script)
    first = as_first_written(script, tmp_path)
    with Warnings() as said:
        unbroken = run_script(first, tmp_path / "unbroken")
    assert len(said) == 1
    assert [name for name in names_in_pasted_lines(script) if name not in said[0]] == []
    is_exact = False
    with contextlib.suppress(ValueError):  # a replay buffer that has come back empty cannot be sampled
        is_exact = through_stops(lambda: run_script(first, tmp_path / "stopped"), every=7) == unbroken
    assert is_exact == (script.stem in ONLY_PRINTS)
    assert check_script(first, tmp_path / "check").result == ("exact" if is_exact else "differs")
