"""Whether an error could have been caught between two moments, read from the program's source.

It is the last resort, for a loop that was left while a variable kept `enumerate(loop)` or the like alive.
"""

import ast
import functools
import linecache
from types import CodeType, FrameType

# These tell of no failed step. A second Ctrl-C does, but that is known by other means.
_HARMLESS = frozenset({"KeyboardInterrupt", "Preempted", "StopIteration", "GeneratorExit"})

Stack = dict[tuple[int, CodeType], int]  # each frame's line, the innermost first. It keeps no frame alive.


def stack_of(frame: FrameType | None) -> Stack:
    stack = {}
    while frame:
        stack[id(frame), frame.f_code] = frame.f_lineno
        frame = frame.f_back
    return stack


def catcher_between(then: Stack, now: Stack) -> str | None:
    """The place of a `try` or `suppress` that was open `then`, is over `now`, and may swallow an error."""
    for frame, line in then.items():
        code = frame[1]
        source = "".join(linecache.getlines(code.co_filename))
        for body in _guarded_lines(source):
            if line in body and body.start >= code.co_firstlineno and now.get(frame, 0) not in body:
                return f"{code.co_filename}:{line}"
        if frame in now:
            break
    return None


@functools.lru_cache(maxsize=16)
def _guarded_lines(source: str) -> list[range]:
    try:
        nodes = ast.walk(ast.parse(source))
    except (SyntaxError, ValueError):  # the file has been edited since, or is a notebook's cell
        return []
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
