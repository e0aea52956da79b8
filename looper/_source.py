"""What only the program's source can tell of a loop that was left early. With no source, the answer is no."""

import ast
import functools
import inspect
import linecache
import threading
from types import CodeType, FrameType

# These tell of no failed step. A second Ctrl-C does, but that is known by other means.
_HARMLESS = frozenset({"KeyboardInterrupt", "Preempted", "StopIteration", "GeneratorExit"})

# On Python 3.11 two threads that parse at once can get a SystemError.
_parsing = threading.RLock()

Stack = dict[tuple[int, CodeType], int]  # each frame's line, the innermost first. It keeps no frame alive.


def stack_of(frame: FrameType | None) -> Stack:
    stack = {}
    while frame:
        stack[id(frame), frame.f_code] = frame.f_lineno
        frame = frame.f_back
    return stack


def catcher_between(then: Stack, now: Stack) -> str | None:
    """The place of a `try` or `suppress` that was open `then`, is over `now`, and may swallow an error.

    It is the last resort, for a loop that was left while a variable kept `enumerate(loop)` or the like alive.
    """
    for frame, line in then.items():
        code = frame[1]
        for body in _guarded_lines(_source_of(code)):
            if line in body and body.start >= code.co_firstlineno and now.get(frame, 0) not in body:
                return f"{code.co_filename}:{line}"
        if frame in now:
            break
    return None


def sets_a_flag(begun_in: Stack) -> bool:
    """Whether the loop that began there binds a variable, such as `done`, by which a loop around it ends."""
    for (_, code), line in begun_in.items():
        if not code.co_flags & inspect.CO_GENERATOR:  # which would be a wrapper, such as tqdm's
            return _sets_a_flag(_source_of(code), line)
    return False


def _source_of(code: CodeType) -> str:
    return "".join(linecache.getlines(code.co_filename))


def _nodes_of(source: str) -> list[ast.AST]:
    try:
        with _parsing:
            return list(ast.walk(ast.parse(source)))
    except Exception:  # the file has been edited since, say, or is a notebook's cell
        return []


@functools.lru_cache(maxsize=16)
def _sets_a_flag(source: str, line: int) -> bool:
    loops = [node for node in _nodes_of(source) if isinstance(node, ast.For | ast.While)]
    around = [loop for loop in loops if loop.lineno <= line <= (loop.end_lineno or 0)]  # the outermost first
    if len(around) < 2:
        return False
    outer, inner = around[-2:]
    later = (
        node for node in ast.walk(outer) if isinstance(node, ast.If) and node.lineno > (inner.end_lineno or 0)
    )
    exits = [
        node for node in later if any(isinstance(each, ast.Break | ast.Return) for each in ast.walk(node))
    ]
    return any(_variables(inner, ast.Store) & _variables(node.test, ast.Load) for node in exits)


def _variables(tree: ast.AST, use: type[ast.expr_context]) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, use)}


@functools.lru_cache(maxsize=16)
def _guarded_lines(source: str) -> list[range]:
    nodes = _nodes_of(source)
    guards = (node for node in nodes if isinstance(node, ast.Try | ast.With) and _may_swallow(node))
    return [range(_first_line(node), (node.body[-1].end_lineno or 0) + 1) for node in guards]


def _first_line(node: ast.Try | ast.With) -> int:
    """In `with suppress(...), Run(...):` the run ends first, on that line, while the guard is still open."""
    is_outer = isinstance(node, ast.With) and "suppress" not in ast.unparse(node.items[-1])
    return node.lineno if is_outer else node.body[0].lineno


def _may_swallow(node: ast.Try | ast.With) -> bool:
    if isinstance(node, ast.Try):
        caught = [each.type for each in node.handlers if not isinstance(each.body[-1], ast.Raise)]
    else:
        calls = [item.context_expr for item in node.items if isinstance(item.context_expr, ast.Call)]
        caught = [kind for call in calls if _name(call.func) == "suppress" for kind in call.args]
    kinds = [kind for each in caught for kind in (each.elts if isinstance(each, ast.Tuple) else [each])]
    return any(_name(kind) not in _HARMLESS for kind in kinds)


def _name(node: ast.expr | None) -> str:
    return ast.unparse(node).rpartition(".")[2] if node else ""
