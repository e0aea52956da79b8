"""Following one pass of a loop through its source, and through the user's functions that it calls."""

import ast
import contextlib
import re
import types
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ._names import (
    Callee,
    Target,
    callee_in,
    callee_of,
    is_open,
    names_of_frame,
    names_of_function,
    resolve,
)
from ._scopes import UNBOUND, Scope, Scopes, Variable
from ._sites import Site
from ._syntax import FUNCTIONS, definition_of, last_name, names_in, statements_after
from ._uses import Part, Use, Uses

_EXTENDERS = frozenset({"append", "appendleft", "extend", "extendleft", "insert", "add"})
_CHANGERS = _EXTENDERS | {"update", "pop", "popleft", "remove", "setdefault", "sort", "fill", "step"}
_CHANGERS |= {"partial_fit", "load_state_dict", "update_parameters"}
_RESETTERS = frozenset({"reset", "clear", "zero_", "seed", "manual_seed"})
# These leave what is saved of their object as it is.
_HARMLESS = frozenset({"train", "eval", "zero_grad", "set_epoch"})
_CLOCKS = re.compile(r"(time|perf_counter|monotonic|process_time)(_ns)?|now|utcnow|(default_)?timer")
_COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_MOST_CALLS, _MAX_DEPTH = 500, 8


class Flow:
    """It goes through the code once, in order. A loop inside is taken to run at least once."""

    def __init__(
        self, scopes: Scopes, stack: types.FrameType, state: object, in_state: Container[Hashable]
    ) -> None:
        """`in_state` has the ids of the objects that are saved with `state`."""
        self.uses = Uses()
        self._scopes, self._stack, self._state, self._in_state = scopes, stack, state, in_state
        self._names = names_of_frame(scopes, stack)
        self._part = Part.ABOVE
        self._bound: set[Hashable] = set()  # surely, by now
        self._has_left = False  # by `continue`, `return` or the like
        self._returns: list[set[Hashable]] = []  # what was bound at each `return` of this function
        self._read: list[Use] = []
        self._calls: list[Any] = []
        self._calls_left = _MOST_CALLS

    def through_loop(self, site: Site, jobs: Iterable[Any]) -> Uses:
        self._names.rebound = names_in(ast.walk(site.loop), ast.Store)
        if isinstance(site.loop, ast.For):
            self._bind(site.loop.target)
        else:
            self._visit(site.loop.test)
        self._block(site.loop.body)
        self._part = Part.REST
        for job in jobs:
            if callee := callee_in(job):
                with self._perhaps():
                    self._follow(callee, [*callee.receiver], {}, getattr(job, "__self__", UNBOUND))
        self.uses.spread_clocks()
        return self.uses

    def after_loop(self, site: Site) -> Uses:
        self._block(list(statements_after(site.loop, definition_of(site.frame.f_code))))
        return self.uses

    # Statements

    def _block(self, statements: Sequence[ast.AST]) -> None:
        for statement in statements:
            self._visit(statement)

    def _visit(self, node: Any) -> None:
        match node:
            case ast.Assign(targets=targets, value=value):
                self._assign(targets, value)
            case ast.AnnAssign(target=target, value=value) | ast.NamedExpr(target=target, value=value):
                self._assign([target] if value else [], value)
            case ast.AugAssign(target=target, value=value):
                self._visit_loaded(target)
                self._assign([target], value, is_in_place=True)
            case ast.If(test=test, body=body, orelse=orelse):
                self._visit(test)
                self._either([body, orelse])
            case ast.For() | ast.AsyncFor() | ast.While():
                self._loop(node)
            case ast.Try():
                self._either([[*node.body, *node.orelse], *([each] for each in node.handlers)])
                self._block(node.finalbody)
            case ast.Match(subject=subject, cases=cases):
                self._visit(subject)
                self._either([[each] for each in cases])
            case ast.Return() | ast.Raise() | ast.Continue() | ast.Break():
                self._block(list(ast.iter_child_nodes(node)))
                self._returns += [set(self._bound)] if isinstance(node, ast.Return) else []
                self._has_left = True
            case ast.Call():
                self._call(node)
            case ast.Name() | ast.Attribute() | ast.Subscript():
                self._visit_loaded(node) if isinstance(node.ctx, ast.Load) else self._bind(node)
            case _ if isinstance(node, FUNCTIONS | _COMPREHENSIONS):
                self._nested(node)
            case ast.AST() if not isinstance(node, ast.ClassDef):
                self._block(list(ast.iter_child_nodes(node)))

    def _either(self, branches: Sequence[Sequence[ast.AST]]) -> None:
        before, had_left, outcomes = self._bound, self._has_left, []
        for branch in branches:
            self._bound, self._has_left = set(before), False
            self._block(branch)
            outcomes += [] if self._has_left else [self._bound]
        self._bound = set.intersection(*outcomes) if outcomes else before
        self._has_left = had_left or not outcomes

    @contextlib.contextmanager
    def _perhaps(self) -> Iterator[None]:
        """What the block binds is not surely bound after it."""
        before, has_left = set(self._bound), self._has_left
        yield
        self._bound, self._has_left = before, has_left

    def _loop(self, node: Any) -> None:
        has_left = self._has_left
        if isinstance(node, ast.While):
            self._visit(node.test)
        else:
            self._iterate(node.iter)
            self._bind(node.target)
        self._block(node.body)
        self._has_left = has_left
        self._either([node.orelse, []])

    def _iterate(self, node: ast.expr) -> None:
        target = self._resolve(node)
        if target and not target.rest and (callee := callee_of(target._replace(rest=("__iter__",)))):
            self._follow(callee, callee.receiver, {})
            if callee := callee_of(target._replace(rest=("__next__",))):
                self._follow(callee, callee.receiver, {})
        else:
            self._visit(node)

    def _nested(self, node: Any) -> None:
        inner = list(ast.walk(node))
        own = names_in(inner, ast.Store) | {each.arg for each in inner if isinstance(each, ast.arg)}
        shared = {
            name for each in inner if isinstance(each, ast.Nonlocal | ast.Global) for name in each.names
        }
        for generator in getattr(node, "generators", ())[:1]:
            self._iterate(generator.iter)
        outer, self._names = self._names, self._names.hiding(own - shared)
        returns, self._returns = self._returns, []
        with self._perhaps():
            self._block(list(ast.iter_child_nodes(node)))
        self._names, self._returns = outer, returns

    # Variables

    def _resolve(self, node: ast.expr) -> Target | None:
        return resolve(node, self._names, self._in_state)

    def _visit_loaded(self, node: Any) -> None:
        if isinstance(node, ast.Attribute):
            self.uses.attributes.add(node.attr)
        if (key := self._key_of_state(node)) is not None:
            self.uses.keys_above |= set() if self._part is Part.REST else {key}
        elif not (target := self._resolve(node)):
            self._block(list(ast.iter_child_nodes(node)))
        elif callee := callee_of(target) if target.rest else callee_in(target.variable.get()):
            with self._perhaps():  # a property, or a function that is handed to another
                self._follow(callee, callee.receiver, {})
        else:
            self._note_read(target.variable)

    def _key_of_state(self, node: Any) -> str | None:
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            target = self._resolve(node.value)
            if target and not target.rest and target.variable.get() is self._state:
                return str(node.slice.value)
        return None

    def _note_read(self, variable: Variable, is_harmless: bool = False, depth: int = 0) -> Use:
        use, value = self.uses.of(variable), variable.get()
        use.is_read_first = use.is_read_first or variable.identity() not in self._bound
        use.read_in.add(self._part)
        self._read.append(use)
        if self._part is not Part.REST and not is_harmless:
            self.uses.read_above.append(value)
        # Code that is handed the whole object may change any attribute.
        is_instance = not isinstance(value, type | types.ModuleType) and is_open(value, self._in_state)
        if is_instance and depth < 2 and variable.path[0] not in self._names.rebound:
            for name in list(getattr(value, "__dict__", ())):
                if not self.uses.of(variable.attribute(name)).is_bound:
                    self._note_read(variable.attribute(name), is_harmless, depth + 1)
        return use

    def _assign(self, targets: list[ast.expr], value: Any, is_in_place: bool = False) -> None:
        alias = self._resolve(value) if value else None
        start = len(self._read)
        self._visit(value)
        nodes = list(ast.walk(value)) if value else []
        is_clock = any(
            isinstance(each, ast.Call) and _CLOCKS.fullmatch(last_name(each.func)) for each in nodes
        )
        is_clock = is_clock or not self._names.clocks.isdisjoint(names_in(nodes, ast.Load))
        operands = [self._resolve(each) for each in nodes if isinstance(each, ast.Name | ast.Attribute)]
        sources = set(self._read[start:])
        for target in targets:
            for use in self._bind(target, is_in_place):
                use.is_clock = use.is_clock or is_clock
                use.sources |= sources
                use.operands |= {self.uses.of(each.variable) for each in operands if each}
            if isinstance(target, ast.Name) and target.id in self._names.aliases:
                self._names.aliases[target.id] = alias.variable if alias and not alias.rest else None
                self._names.clocks |= {target.id} if is_clock else set()

    def _bind(self, node: Any, is_in_place: bool = False) -> list[Use]:
        if isinstance(node, ast.Tuple | ast.List | ast.Starred):
            parts = [each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
            return [use for each in parts for use in self._bind(each)]
        if isinstance(node, ast.Name) and node.id in self._names.aliases:
            if is_in_place and (alias := self._names.aliases[node.id]):
                self.uses.of(alias).is_changed = True
            self._names.aliases[node.id] = None
            return []
        if isinstance(node, ast.Attribute):
            self.uses.attributes.add(node.attr)
        if (key := self._key_of_state(node)) is not None:
            self.uses.assigned_keys.add(key)
        target = self._resolve(node)
        if target is None or target.rest:
            self._visit_loaded(node)
            if isinstance(node, ast.Subscript) and (holder := self._resolve(node.value)) and not holder.rest:
                self.uses.of(holder.variable).is_changed = True
            return []
        use = self.uses.of(target.variable)
        use.is_bound, use.is_assigned = True, use.is_assigned or not is_in_place
        use.bound_in.add(self._part)
        self._bound.add(target.variable.identity())
        return [use]

    # Calls

    def _call(self, call: ast.Call) -> None:
        name, target = last_name(call.func), self._resolve(call.func)
        arguments = [*call.args, *(each.value for each in call.keywords)]
        self.uses.attributes.add(name)
        if target and (callee := callee_of(target)):
            passed = [*callee.receiver, *map(self._pass, call.args)]
            self._follow(callee, passed, {each.arg: self._pass(each.value) for each in call.keywords})
        elif name in ("batches", "steps") and isinstance(call.func, ast.Attribute):
            self._part = Part.LOADER if self._part is Part.ABOVE else self._part
            self._block(arguments)
            self._part, self.uses.has_pass = Part.REST, True
        elif name == "super" and (own := next(iter(self._names.aliases.values()), None)):
            self._note_read(own)
        elif name == "len" and arguments and (measured := self._resolve(arguments[0])):
            self._note_read(measured.variable, is_harmless=True)
        else:
            self._block(arguments)
            self._call_method(call, target, name) if target else self._visit(call.func)
            if name == "shuffle" and call.args and (shuffled := self._resolve(call.args[0])):
                self.uses.of(shuffled.variable).is_changed = True

    def _call_method(self, call: ast.Call, target: Target, name: str) -> None:
        variable, value = target.variable, target.variable.get()
        if value is self._state:
            self.uses.assigned_keys |= {each.arg for each in call.keywords if each.arg}
        # An environment's generator outlasts its `reset`.
        if target.rest == (name,) and name in _RESETTERS and not hasattr(type(value), "step"):
            self._bound.add(variable.identity())
            self.uses.of(variable).is_reset = True
        use = self._note_read(variable, is_harmless=name in _HARMLESS)
        if target.rest and (name in _CHANGERS or re.fullmatch("[a-z].*_", name)) and name != "requires_grad_":
            use.is_changed, use.is_extended = True, use.is_extended or name in _EXTENDERS

    def _pass(self, argument: ast.expr) -> Variable | None:
        """The variable that a parameter will stand for. It counts as read only if the function reads it."""
        target = self._resolve(argument)
        if target and not target.rest:
            return target.variable
        self._visit(argument)
        return None

    def _follow(
        self,
        callee: Callee,
        passed: Sequence[Variable | None],
        by_name: Mapping[str | None, Variable | None],
        receiver: Any = UNBOUND,
    ) -> None:
        function, code = callee.function, callee.function.__code__
        definition = definition_of(code)
        arguments = dict(zip(code.co_varnames[: code.co_argcount], passed, strict=False))
        arguments |= {name: each for name, each in by_name.items() if name in code.co_varnames}
        self._calls_left -= 1
        can_follow = definition and function not in self._calls and len(self._calls) < _MAX_DEPTH
        for each in (*passed, *by_name.values()):
            if each and not (can_follow and self._calls_left > 0 and each in arguments.values()):
                self._note_read(each)
        if not can_follow or self._calls_left <= 0:
            return
        if receiver is not UNBOUND and code.co_argcount:
            arguments[code.co_varnames[0]] = self._variable_holding(receiver)
        outer = self._names, self._returns, self._has_left
        self._names, self._returns, self._has_left = (
            names_of_function(self._scopes, function, self._stack),
            [],
            False,
        )
        self._names.aliases.update(arguments)
        self._calls.append(function)
        self._block(definition.body if isinstance(definition.body, list) else [definition.body])
        self._calls.pop()
        self._bound = set.intersection(self._bound, *self._returns)
        self._names, self._returns, self._has_left = outer

    def _variable_holding(self, value: Any) -> Variable:
        """For the `self` of a method that is a job."""
        scope = self._scopes.of_frame(self._stack)
        name = next((name for name, each in scope.values().items() if each is value), None)
        return (
            Variable(scope, (name,))
            if name
            else Variable(Scope(type(value).__name__, {"self": value}), ("self",))
        )
