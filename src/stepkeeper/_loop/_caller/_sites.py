"""Finding the statement that loops over one of ours, and any wrapper that a resume would mislead."""

import ast
import inspect
import os
from collections.abc import Iterator
from opcode import opname
from types import FrameType
from typing import Any, NamedTuple

from stepkeeper._base import is_user_module

from ._scopes import frames_from
from ._syntax import LOOPS, around, definition_of, last_name, names_in

OUR_LOOPS = ("batches", "steps", "epochs")
_COUNTS = {"batches": "batch", "steps": "step", "epochs": "epoch"}
_PLACES = frozenset(_COUNTS.values())
_PLAIN_LOOP = "for batch in run.batches(wrapper(loader)):  # any wrapper goes inside"
_ZIPS = ("zip", "zip_longest")
_GATHERERS = frozenset({"append", "appendleft", "extend", "put", "add", "insert"})


class Site(NamedTuple):
    frame: FrameType
    loop: Any  # a `for` or a `while`

    @property
    def place(self) -> str:
        return _place(self.frame, self.loop.lineno)

    @property
    def run_name(self) -> str:
        nodes = ast.walk(self.loop.iter if isinstance(self.loop, ast.For) else self.loop.test)
        ours = (each for each in nodes if isinstance(each, ast.Attribute) and each.attr in OUR_LOOPS)
        return next(
            (ast.unparse(each.value) for each in ours if "run" in ast.unparse(each.value).lower()), "run"
        )


class Wrapper(NamedTuple):
    name: str
    place: str
    fault: str
    remedy: str


class Caller(NamedTuple):
    sites: list[Site]  # several if a generator of the user's has the loop, and another function the step
    wrappers: list[Wrapper]
    unreadable: str | None  # why its variables cannot be known


def read_caller(puller: FrameType | None, kind: str, outer_loop: ast.AST | None) -> Caller:
    """`puller` asks `run.<kind>` for its first item, perhaps inside `outer_loop` over `run.epochs`."""
    sites: list[Site] = []
    wrappers: list[Wrapper] = []
    for frame in frames_from(puller):
        code, line = frame.f_code, frame.f_lineno
        if code.co_name in ("__next__", "<genexpr>"):
            continue
        definition = definition_of(code)
        loop = definition and around(list(ast.walk(definition)), line, LOOPS)
        is_users = is_user_module(frame.f_globals.get("__name__"))
        if code.co_flags & inspect.CO_GENERATOR:
            if definition and _operation(frame) != "SEND" and not _hands_on(loop):
                wrappers.append(_reads_ahead(code.co_name, frame, kind))
            if is_users and isinstance(loop, ast.For) and last_name(getattr(loop.iter, "func", None)) == kind:
                sites.append(Site(frame, loop))
            continue
        if definition is None:
            return Caller(sites, wrappers, f"the source of {_place(frame, line)} cannot be read")
        if loop and loop is not outer_loop and _is_pulled_by(loop, frame):
            if not is_users:
                return Caller(sites, wrappers, f"it is in a library, at {_place(frame, line)}")
            sites.append(Site(frame, loop))
            wrappers += _misled_calls(frame, loop, definition, kind) if isinstance(loop, ast.For) else ()
        elif kind == "batches":
            fault = (
                "are not taken by a `for` statement, one for each step, and a resume skips the finished ones"
            )
            wrappers.append(Wrapper(kind, _place(frame, line), fault, _PLAIN_LOOP))
        break
    return Caller(sites, wrappers, None)


def loop_around(frame: FrameType) -> Site | None:
    """The outermost loop of the user's own in which `frame` stands."""
    definition = definition_of(frame.f_code) if is_user_module(frame.f_globals.get("__name__")) else None
    loops = (node for node in (ast.walk(definition) if definition else ()) if isinstance(node, LOOPS))
    loop = next((each for each in loops if each.lineno <= frame.f_lineno <= (each.end_lineno or 0)), None)
    return Site(frame, loop) if loop else None


def asks_for_step(stack: FrameType | None) -> bool:
    """Whether the user's code has so far had an `if` on `run.step` or `run.epoch`, to tell a resume."""
    for frame in frames_from(stack):
        definition = definition_of(frame.f_code) if is_user_module(frame.f_globals.get("__name__")) else None
        nodes = list(ast.walk(definition)) if definition else []
        block = around(nodes, frame.f_lineno, ast.With)
        tests = [node.test for node in nodes if isinstance(node, ast.If) and node.lineno < frame.f_lineno]
        if any(_mentions_place(test, definition) for test in tests):
            return True
        if block and any("Run" in ast.unparse(item) for item in block.items):
            break
    return False


def _place(frame: FrameType, line: int) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}:{line}"


def _operation(frame: FrameType) -> str:
    """A frame that runs a generator may stand at a cache after its instruction."""
    instructions = frame.f_code.co_code[: frame.f_lasti + 1 : 2]
    return opname[instructions.rstrip(b"\0")[-1]]


def _is_pulled_by(loop: Any, frame: FrameType) -> bool:
    if isinstance(loop, ast.For) and frame.f_lineno <= (loop.iter.end_lineno or 0):
        return _operation(frame) == "FOR_ITER"
    calls = (node for node in ast.walk(loop) if isinstance(node, ast.Call))
    return any(last_name(call.func) == "next" and call.lineno == frame.f_lineno for call in calls)


def _hands_on(loop: Any) -> bool:
    """Whether a generator's loop yields what it has just taken, and nothing that it took earlier."""
    nodes = list(ast.walk(loop)) if loop else []
    yields = [node for node in nodes if isinstance(node, ast.Yield | ast.YieldFrom)]
    stores = [node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    calls = [node.func for node in nodes if isinstance(node, ast.Call) and last_name(node.func) in _GATHERERS]
    kept = {last_name(each.value) for each in calls if isinstance(each, ast.Attribute)}
    for each in yields:
        fresh = {store.id for store in stores if store.lineno <= each.lineno}
        if names_in(ast.walk(each), ast.Load) & (kept | {store.id for store in stores} - fresh):
            return False
    return bool(yields)


def _reads_ahead(name: str, frame: FrameType, kind: str) -> Wrapper:
    fault = f"takes from run.{kind} what is not trained on at once, though a checkpoint counts it as done"
    return Wrapper(name.strip("<>"), _place(frame, frame.f_lineno), fault, _PLAIN_LOOP)


def _misled_calls(frame: FrameType, loop: ast.For, definition: Any, kind: str) -> Iterator[Wrapper]:
    place = _place(frame, loop.lineno)
    pulls = [each for each in ast.walk(loop) if isinstance(each, ast.Call) and last_name(each.func) == "next"]
    if any(ast.dump(each) == ast.dump(loop.iter) for call in pulls for each in call.args[:1]):
        yield Wrapper("next", place, "ends a step in the middle of one", "run.batches(loader, group=2)")
    for call, scope in _calls_around(loop.iter, frame, definition, set()):
        name, others = last_name(call.func), [*call.args, *(each.value for each in call.keywords)]
        if any(_mentions_place(each, scope) for each in others):
            continue
        if name == "enumerate" and _uses_count(loop, call, definition):
            start = ast.unparse(others[1]) + " + " if others[1:] else ""
            remedy = f"enumerate({ast.unparse(call.args[0])}, {start}run.{_COUNTS[kind]})"
            yield Wrapper(name, place, "would count from its start again", remedy)
        elif name in _ZIPS:
            yield Wrapper(
                name, place, "would start its other arguments over", "run.batches(zip(first, second))"
            )
        elif name == "islice":
            remedy = "run.batches(loader, limit=n)" if kind == "batches" else f"run.{kind}(n)"
            yield Wrapper(name, place, "would count from its start again", remedy)
        elif name in ("pairwise", "batched", "tee", "cycle", "accumulate"):
            remedy = "run.batches(loader, group=n)" if name == "batched" else f"run.batches({name}(loader))"
            yield Wrapper(name, place, "keeps batches that a checkpoint counts as done", remedy)


def _calls_around(node: Any, frame: FrameType, scope: Any, seen: set[Any]) -> Iterator[tuple[ast.Call, Any]]:
    """The calls that `node` is made by, also through variables and parameters, each with its function."""
    if isinstance(node, ast.Call) and last_name(node.func) not in OUR_LOOPS:
        yield node, scope
        for each in (*node.args, *(keyword.value for keyword in node.keywords)):
            if (each in node.args[:1] or not node.args) and last_name(node.func) not in _ZIPS:
                yield from _calls_around(each, frame, scope, seen)
    elif isinstance(node, ast.IfExp):
        yield from _calls_around(node.body, frame, scope, seen)
        yield from _calls_around(node.orelse, frame, scope, seen)
    elif isinstance(node, ast.Name) and node not in seen:
        seen.add(node)
        if value := _last_assigned(node, scope):
            yield from _calls_around(value, frame, scope, seen)
        elif frame.f_back and (passed := _argument_for(node.id, frame, frame.f_back)):
            yield from _calls_around(passed, frame.f_back, definition_of(frame.f_back.f_code), seen)


def _last_assigned(name: ast.Name, scope: Any) -> ast.expr | None:
    assignments = [
        node for node in ast.walk(scope) if isinstance(node, ast.Assign) and node.lineno < name.lineno
    ]
    own = [node for node in assignments if name.id in map(last_name, node.targets)]
    return max(own, key=lambda node: node.lineno).value if own else None


def _argument_for(name: str, frame: FrameType, caller: FrameType) -> ast.expr | None:
    code, definition = frame.f_code, definition_of(caller.f_code)
    parameters = [each for each in code.co_varnames[: code.co_argcount] if each != "self"]
    if name in parameters and definition:
        for call in ast.walk(definition):
            if isinstance(call, ast.Call) and (call.lineno, last_name(call.func)) == (
                caller.f_lineno,
                code.co_name,
            ):
                by_name = {each.arg: each.value for each in call.keywords}
                return (by_name | dict(zip(parameters, call.args, strict=False))).get(name)
    return None


def _mentions_place(argument: ast.expr, scope: Any) -> bool:
    """Whether it is worked out from `run.batch`, `run.step` or `run.epoch`."""
    if isinstance(argument, ast.Call) and last_name(argument.func) in (*OUR_LOOPS, "tqdm"):
        return False
    nodes = list(ast.walk(argument))
    values = [_last_assigned(node, scope) for node in nodes if isinstance(node, ast.Name)]
    nodes += [
        node for value in values if value and not isinstance(value, ast.Call) for node in ast.walk(value)
    ]
    return any(isinstance(node, ast.Attribute) and node.attr in _PLACES for node in nodes)


def _uses_count(loop: ast.For, call: ast.Call, definition: Any) -> bool:
    if loop.iter is not call or not isinstance(loop.target, ast.Tuple):
        return True
    return last_name(loop.target.elts[0]) in names_in(ast.walk(definition), ast.Load)
