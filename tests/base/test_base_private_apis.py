"""base/private_apis.txt: each name exists, the list is complete, and a user who lacks one is told."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest

import stepkeeper
from stepkeeper._base._private_apis import is_present

PACKAGE = Path(stepkeeper.__file__).parent
ENTRIES = re.findall(r"^\w\S+$", (PACKAGE / "_base/private_apis.txt").read_text(), re.MULTILINE)
# Documented in spite of their underscores.
PUBLIC = {"_make", "_replace", "_asdict", "_fields", "_exit", "_current_frames"}


@pytest.mark.parametrize("entry", ENTRIES)
def test_each_listed_name_exists(entry):
    library = pytest.importorskip(re.split(r"[.:]", entry)[0])
    importlib.import_module(entry.partition(":" if ":" in entry else ".")[0])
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


def test_every_entry_is_checked_and_nothing_is_said_when_nothing_is_missing(run_program):
    modules = {entry.partition(":")[0] for entry in ENTRIES}
    modules = {each for each in modules if importlib.util.find_spec(each.partition(".")[0])}
    source = f"""
        import importlib.util, stepkeeper, {", ".join(sorted(modules))}
        stepkeeper.Coordinator()
        unchecked = stepkeeper._base._private_apis.unchecked
        print([name for name in unchecked if importlib.util.find_spec(name.partition(".")[0])])
    """
    result = run_program(source)
    assert result.stdout == "[]\n", result.stderr
    assert "lacks" not in result.stderr


TORCH_IN_MID_IMPORT = """
    import pathlib, threading
    entered = threading.Event()
    pathlib.Path("torch.py").write_text("import __main__, time; __main__.entered.set(); time.sleep(600)")
    threading.Thread(target=__import__, args=["torch"], daemon=True).start()
    entered.wait()
"""
STUB_OF_TORCH = """
    import sys, types
    sys.modules["torch"] = types.ModuleType("torch")
"""
LAZY_TORCH = """
    import importlib.util, pathlib, sys
    pathlib.Path("torch.py").write_text("print('loaded')")
    spec = importlib.util.find_spec("torch")
    sys.modules["torch"] = importlib.util.module_from_spec(spec)
    importlib.util.LazyLoader(spec.loader).exec_module(sys.modules["torch"])
"""
THREADS_AS_IN_JUPYTER = """
    import threading
    plain = threading.Thread.__init__
    threading.Thread.__init__ = lambda *args, **kwargs: plain(*args, **kwargs)
"""


@pytest.mark.parametrize("setup", [TORCH_IN_MID_IMPORT, STUB_OF_TORCH, LAZY_TORCH, THREADS_AS_IN_JUPYTER])
@pytest.mark.cold
def test_the_check_neither_waits_nor_loads_nor_warns_falsely(run_program, setup):
    result = run_program(setup + "    import stepkeeper\n    stepkeeper.Coordinator()\n")
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.cold
def test_a_user_whose_asyncio_lacks_a_name_is_told_once_what_depends_on_it(run_program):
    source = """
        import stepkeeper, asyncio
        del asyncio.Runner._on_sigint
        stepkeeper.Coordinator(), stepkeeper.Coordinator()
    """
    told = "this version of asyncio lacks asyncio.Runner._on_sigint, which telling a Ctrl-C from a cancel"
    assert run_program(source).stderr.count(told) == 1


@pytest.mark.cold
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
