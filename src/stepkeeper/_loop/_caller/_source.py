"""What only the program's source can tell of a loop that was left early. With no source, nothing is found."""

import ast
import functools
import inspect
import linecache
from types import CodeType, FrameType

from ._scopes import frames_from
from ._syntax import LOOPS, around, last_name, names_in, nodes_of, source_of

# These tell of no failed step. A second Ctrl-C does, but that is known by other means.
_HARMLESS = frozenset({"KeyboardInterrupt", "Preempted", "StopIteration", "GeneratorExit"})

_ASSIGNMENTS = ast.Assign | ast.AugAssign | ast.AnnAssign

Stack = dict[tuple[int, CodeType], int]  # each frame's line, the innermost first. It keeps no frame alive.


def stack_of(frame: FrameType | None) -> Stack:
    return {(id(each), each.f_code): each.f_lineno for each in frames_from(frame)}


def guards_around(code: CodeType, line: int) -> list[range]:
    """The lines of each `try` or `suppress` in `code` that `line` is in, and that may swallow an error."""
    bodies = _guarded_lines(source_of(code))
    return [body for body in bodies if line in body and body.start >= code.co_firstlineno]


def is_harmless(error: BaseException) -> bool:
    return type(error).__name__ in _HARMLESS


def catcher_between(then: Stack, now: Stack) -> str | None:
    """The place of a `try` or `suppress` that was open `then`, is over `now`, and may swallow an error.

    It is the last resort, for a loop that was left while a variable kept `enumerate(loop)` or the like alive.
    """
    for frame, line in then.items():
        code = frame[1]
        if any(now.get(frame, 0) not in body for body in guards_around(code, line)):
            return f"{code.co_filename}:{line}"
        if frame in now:
            break
    return None


def break_tells_of_itself(loop: Stack, epochs: Stack | None) -> bool:
    """Whether the code after a `break` may learn something from it that is not in the state.

    A resume that skipped the loop would lack that. `epochs` is the loop around `loop`, if there is one.
    """
    code, line = _for_statement(loop)
    source = source_of(code)
    if _leaves_word(source, line):
        return True
    if epochs is None:
        return _binds_for_later(source, line)
    outer_code, outer_line = _for_statement(epochs)
    return _ends_on_a_condition(source_of(outer_code), outer_line, line if outer_code is code else 0)


def name_of_loop(loop: Stack) -> str:
    """Tells a program's loops apart, and outlasts edits elsewhere in its file."""
    code, line = _for_statement(loop)
    return f"{code.co_qualname}: {linecache.getline(code.co_filename, line).strip()}"


def _for_statement(loop: Stack) -> tuple[CodeType, int]:
    places = [(code, line) for (_, code), line in loop.items()]
    # A generator would be a wrapper, such as tqdm's.
    return next((each for each in places if not each[0].co_flags & inspect.CO_GENERATOR), places[0])


@functools.lru_cache(maxsize=16)
def _leaves_word(source: str, line: int) -> bool:
    """By the loop's `else`, by a value that it returns, or by a flag that is set beside the `break`."""
    if (loop := around(nodes_of(source), line, LOOPS)) is None:
        return False
    conditions = [node for node in ast.walk(loop) if isinstance(node, ast.If)]
    branches = [block for node in conditions for block in (node.body, node.orelse)]
    exits = [block for block in branches if block and isinstance(block[-1], ast.Break | ast.Return)]
    sets_a_flag = any(isinstance(each, _ASSIGNMENTS) for block in exits for each in block)
    returns_a_value = any(isinstance(node, ast.Return) and node.value for node in ast.walk(loop))
    return bool(loop.orelse) or sets_a_flag or returns_a_value


@functools.lru_cache(maxsize=16)
def _binds_for_later(source: str, line: int) -> bool:
    nodes = nodes_of(source)
    if (loop := around(nodes, line, LOOPS)) is None:
        return False
    scope = around(nodes, line, ast.FunctionDef | ast.AsyncFunctionDef) or nodes[0]
    later = [node for node in ast.walk(scope) if getattr(node, "lineno", 0) > loop.end_lineno]
    only_read_later = names_in(later, ast.Load) - names_in(later, ast.Store)
    return bool(names_in(ast.walk(loop), ast.Store) & only_read_later)


@functools.lru_cache(maxsize=16)
def _ends_on_a_condition(source: str, line: int, inner_line: int) -> bool:
    """Whether the loop at `line` has a `break` or `return` of its own, outside the one at `inner_line`."""
    nodes = nodes_of(source)
    loop, inner = (around(nodes, each, LOOPS) for each in (line, inner_line))
    if loop is None:
        return False
    own = set(ast.walk(loop)) - set(ast.walk(inner) if inner else ())
    return any(isinstance(node, ast.Break | ast.Return) for node in own)


@functools.lru_cache(maxsize=16)
def _guarded_lines(source: str) -> list[range]:
    nodes = nodes_of(source)
    guards = (node for node in nodes if isinstance(node, ast.Try | ast.With) and _may_swallow(node))
    return [range(_first_line(node), (node.body[-1].end_lineno or 0) + 1) for node in guards]


def _first_line(node: ast.Try | ast.With) -> int:
    """In `with suppress(...), Run(...):` the run ends first, on that line, while the guard is still open."""
    is_outer = isinstance(node, ast.With) and "suppress" not in ast.unparse(node.items[-1])
    return node.lineno if is_outer else node.body[0].lineno


def _may_swallow(node: ast.Try | ast.With) -> bool:
    if isinstance(node, ast.Try):
        caught = [each.type for each in node.handlers if not _always_raises(each)]
    else:
        calls = [item.context_expr for item in node.items if isinstance(item.context_expr, ast.Call)]
        caught = [kind for call in calls if last_name(call.func) == "suppress" for kind in call.args]
    kinds = [kind for each in caught for kind in (each.elts if isinstance(each, ast.Tuple) else [each])]
    return any(last_name(kind) not in _HARMLESS for kind in kinds)


def _always_raises(handler: ast.ExceptHandler) -> bool:
    has_a_way_out = any(isinstance(node, ast.Break | ast.Continue | ast.Return) for node in ast.walk(handler))
    return isinstance(handler.body[-1], ast.Raise) and not has_a_way_out
