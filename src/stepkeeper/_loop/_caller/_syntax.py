"""The syntax tree of the user's code. With no source, nothing is found."""

import ast
import dis
import functools
import linecache
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

LOOPS = ast.For | ast.While
FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def source_of(code: CodeType) -> str:
    return "".join(linecache.getlines(code.co_filename))


@functools.lru_cache(maxsize=16)
def nodes_of(source: str) -> list[ast.AST]:
    """Outer ones come before those inside them."""
    try:
        return list(ast.walk(ast.parse(source))) if source else []
    except Exception:  # the file has been edited since, say
        return []


def around(nodes: list[ast.AST], line: int, kinds: Any) -> Any:
    """The innermost node of one of `kinds` that spans `line`, or None."""
    spanning = [node for node in nodes if isinstance(node, kinds) and node.lineno <= line <= node.end_lineno]
    return spanning[-1] if spanning else None


def definition_of(code: CodeType) -> Any:
    """The function, or for a script's top level the module. None if it is not found."""
    source = source_of(code)
    if code.co_name in ("<module>", "<cell>") or code.co_name.startswith("<cell "):
        return next(iter(nodes_of(source)), None)
    return _definitions(source).get((code.co_name, code.co_firstlineno))


@functools.lru_cache(maxsize=16)
def _definitions(source: str) -> dict[tuple[str, int], ast.AST]:
    found: dict[tuple[str, int], ast.AST] = {}
    for node in nodes_of(source):
        if isinstance(node, FUNCTIONS):
            first = [*getattr(node, "decorator_list", ()), node][0]
            found[getattr(node, "name", "<lambda>"), first.lineno] = node
    return found


def names_in(nodes: Iterable[ast.AST], use: type[ast.expr_context]) -> set[str]:
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, use)}


def names_that_functions_share(code: CodeType) -> set[str]:
    """The variables of `code` that a function inside it can read, such as a dataset's or a schedule's."""
    shared = set(code.co_cellvars)
    inner = [each for each in code.co_consts if type(each) is CodeType]
    for each in inner if code.co_name == "<module>" else ():
        inner += [nested for nested in each.co_consts if type(nested) is CodeType]
        shared |= {op.argval for op in dis.get_instructions(each) if op.opname == "LOAD_GLOBAL"}
    return shared


def last_name(node: ast.expr | None) -> str:
    """`islice`, for `itertools.islice`."""
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def statements_after(loop: ast.stmt, definition: Any) -> Iterator[ast.stmt]:
    """Those that follow `loop`, in its own block and then in each block around that."""
    yield from getattr(loop, "orelse", ())
    outer = [node for node in ast.walk(definition) if node is definition or _spans(node, loop)]
    for node in reversed(outer):
        for block in (getattr(node, field, None) for field in ("body", "orelse", "finalbody")):
            if isinstance(block, list) and any(_spans(each, loop) for each in block):
                yield from (each for each in block if each.lineno > (loop.end_lineno or 0))


def statements_before(loop: ast.stmt, definition: Any) -> Iterator[ast.stmt]:
    """Those that lead up to `loop`, from the `with Run`, the loop or the function around it."""
    outer = [
        node
        for node in ast.walk(definition)
        if node is definition or (_spans(node, loop) and node is not loop)
    ]
    starts = [at for at, node in enumerate(outer) if isinstance(node, LOOPS) or _enters_a_run(node)]
    for node in outer[max(starts, default=0) :]:
        for block in (getattr(node, field, None) for field in ("body", "orelse")):
            if isinstance(block, list) and any(_spans(each, loop) for each in block):
                yield from (each for each in block if (each.end_lineno or 0) < loop.lineno)


def _enters_a_run(node: ast.AST) -> bool:
    return isinstance(node, ast.With) and any("run" in ast.unparse(item).lower() for item in node.items)


def _spans(node: Any, inner: ast.stmt) -> bool:
    return isinstance(node, ast.stmt) and node.lineno <= inner.lineno <= (node.end_lineno or 0)
