"""base/private_apis.txt: each name exists, the list is complete, and a user who lacks one is told."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest

import stepkeeper
from stepkeeper._base._private_apis import is_present, listed_apis

ENTRIES = [entry for entry, _ in listed_apis()]
PACKAGE = Path(stepkeeper.__file__).parent
# Documented in spite of their underscores.
PUBLIC = {"_replace", "_asdict", "_fields", "_exit", "_current_frames"}


@pytest.mark.parametrize("entry", ENTRIES)
def test_each_listed_name_exists(entry):
    library = pytest.importorskip(re.split(r"[.:]", entry)[0])
    if "._cuda_" in entry and not library.version.cuda:
        # A build without CUDA still ships the compiler's list of the functions of one with it.
        known = Path(library.__file__).with_name("_dynamo").joinpath("trace_rules.py").read_text()
        assert f'"{entry.replace(":", ".")}"' in known
    else:
        assert is_present(entry)


@pytest.mark.parametrize(
    "entry",
    [
        "threading:_gone",
        "threading:Thread._gone",
        "threading:Gone._started",
        "opcode:opmap.GONE",
        "asyncio._gone",
        "asyncio._gone._too",
    ],
)
def test_a_name_that_is_gone_is_found_out(entry):
    assert not is_present(entry)


def foreign_private_names(source):
    """The private attributes that `source` uses, other than on its own objects."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            yield str(getattr(node.args[1], "value", ""))


def test_every_private_name_that_the_source_uses_is_listed():
    paths = [path for folder in PACKAGE.iterdir() for path in folder.rglob("*.py") if "pb2" not in path.name]
    sources = [path.read_text() for path in paths]
    assert len(sources) > 100
    used = {name for source in sources for name in foreign_private_names(source)}
    own = set(re.findall(r"(?:self\.|def )(_\w+)", "\n".join(sources)))
    listed = {part for entry in ENTRIES for part in re.split(r"[.:]", entry)}
    private = {name for name in used if re.fullmatch(r"_[A-Za-z]\w*", name)}
    assert "_foreach_copy_" in private
    assert private - own - listed - PUBLIC == set()


def test_nothing_is_said_when_nothing_is_missing(run_program):
    libraries = [name for name in ("anyio", "torch", "torchdata") if importlib.util.find_spec(name)]
    source = f"""
        import asyncio, stepkeeper, {", ".join(libraries)}
        with stepkeeper.Run(progress=False):
            pass
    """
    result = run_program(source)
    assert result.returncode == 0, result.stderr
    assert "lacks" not in result.stderr


def test_a_user_whose_asyncio_lacks_a_name_is_told_once_what_depends_on_it(run_program):
    source = """
        import stepkeeper, asyncio
        del asyncio.Runner._on_sigint
        stepkeeper.Coordinator(), stepkeeper.Coordinator()
    """
    told = "this version of asyncio lacks asyncio.Runner._on_sigint, which telling a Ctrl-C from a cancel"
    assert run_program(source).stderr.count(told) == 1


def test_a_library_that_is_imported_late_is_checked_at_its_first_use(run_program):
    pytest.importorskip("torch")
    source = """
        import stepkeeper
        with stepkeeper.Checkpointer("saved") as checkpointer:
            import torch
            del torch.utils.data.dataloader._MultiProcessingDataLoaderIter._shutdown_workers
            checkpointer.save(1, {"w": torch.ones(2)})
    """
    result = run_program(source)
    assert result.returncode == 0, result.stderr
    assert re.search(r"torch lacks .*_shutdown_workers, which resuming a DataLoader", result.stderr)
