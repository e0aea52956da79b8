"""What one pass of a loop does with each variable, also in the user's functions that it calls."""

import ast
import itertools
import re
import types
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from typing import Any

from stepkeeper.checkpoint import walk

from ._control import ControlFlow
from ._left_out import may_leave_out
from ._names import (
    Callee,
    Target,
    callee_in,
    callee_of,
    is_open,
    mutable_defaults,
    names_of_frame,
    names_of_function,
    resolve,
)
from ._scopes import Scopes, Variable
from ._sites import Site
from ._syntax import (
    definition_of,
    last_name,
    names_in,
    names_that_functions_share,
    statements_after,
    statements_before,
)
from ._uses import Part, Use, Uses

_EXTENDERS = frozenset({"append", "appendleft", "extend", "extendleft", "insert", "add"})
_CHANGERS = _EXTENDERS | {"update", "pop", "popleft", "remove", "setdefault", "sort", "fill", "step"}
_CHANGERS |= {"partial_fit", "load_state_dict", "update_parameters"}
_CHANGERS_OF_FIRST_ARGUMENT = frozenset({"shuffle", "at", "copyto", "put_along_axis"})  # as in `np.add.at`
_IN_PLACE = re.compile("(?!requires_grad_)[a-z].*_")  # as torch names them
_RESETTERS = frozenset({"reset", "clear", "zero_", "seed", "manual_seed"})
_COPIERS = frozenset({"copy", "deepcopy", "clone"})
# These leave what is saved of their object as it is.
_HARMLESS = frozenset({"train", "eval", "zero_grad", "set_epoch"})
_CLOCKS = re.compile(r"(time|perf_counter|monotonic|process_time)(_ns)?|now|utcnow|(default_)?timer")
_REGISTERS_HOOK = re.compile("register_.*hook")
_MOST_CALLS, _MAX_DEPTH = 500, 8
_FEW = 32  # a container with no more items may hold callbacks


class Flow(ControlFlow):
    """Each reads one stretch of code."""

    def __init__(self, scopes: Scopes, site: Site, state: object, in_state: Container[Hashable]) -> None:
        """`in_state` has the ids of the objects that are saved with `state`."""
        super().__init__()
        self._uses = Uses()
        self._scopes, self._site, self._state, self._in_state = scopes, site, state, in_state
        self._names = names_of_frame(scopes, site.frame)
        self._part = Part.ABOVE
        self._read: list[Use] = []
        self._calls: list[Any] = []
        self._calls_left = _MOST_CALLS
        self._inner_loops = 0  # that the code at hand stands in
        self._is_after_backward = False  # within one step

    def through_loop(self, jobs: Iterable[Any]) -> Uses:
        loop = self._site.loop
        self._names.rebound = names_in(ast.walk(loop), ast.Store)
        if isinstance(loop, ast.For):
            self._bind(loop.target)
        else:
            self._visit(loop.test)
        self._block(loop.body)
        self._part, keys_of_step = Part.REST, set(self._uses.read_keys)
        for job in jobs:
            self._is_after_backward = False
            with self._perhaps():
                self._follow_job(job)
        self._uses.read_keys = keys_of_step
        for name in names_that_functions_share(self._site.frame.f_code) & set(self._names.rebound):
            if variable := self._names(name):
                self._uses.of(variable).is_read_unseen = True
        self._uses.finish(
            self._bound, may_end_early=any(isinstance(each, ast.Continue) for each in ast.walk(loop))
        )
        return self._uses

    def before_loop(self) -> Uses:
        self._block(list(statements_before(self._site.loop, definition_of(self._site.frame.f_code))))
        return self._uses

    def after_loop(self) -> Uses:
        self._block(list(statements_after(self._site.loop, definition_of(self._site.frame.f_code))))
        return self._uses

    def _loop(self, node: Any) -> None:
        self._inner_loops += 1
        super()._loop(node)
        self._inner_loops -= 1
        if self._uses.has_pass and not self._inner_loops:  # a resume may start below the batch loop
            self._is_after_backward = False

    def _resolve(self, node: ast.expr, is_changed: bool = False) -> Target | None:
        return resolve(node, self._names, self._in_state, self._entry, is_changed)

    def _entry(self, node: ast.expr) -> Variable | None:
        """For `state["key"]`, if that is an object whose `state_dict` may leave some of it out."""
        if (key := self._key_of_state(node)) is None or not may_leave_out(
            self._scopes.state.values().get(key)
        ):
            return None
        self._note_key_read(key)
        return Variable(self._scopes.state, (key,))

    def _note_key_read(self, key: str) -> None:
        self._uses.read_keys.add(key)
        self._read.append(self._uses.of_key(key, self._part))

    def _variable(self, node: ast.expr) -> Variable | None:
        target = self._resolve(node)
        return target.variable if target and not target.rest else None

    def _key_of_state(self, node: Any) -> str | None:
        """For `state["key"]`."""
        if not (isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant)):
            return None
        variable = self._variable(node.value)
        return str(node.slice.value) if variable and variable.get() is self._state else None

    # Reading

    def _load(self, node: Any) -> None:
        if isinstance(node, ast.Attribute):
            self._uses.attributes.add(node.attr)
            self._note_gradient_read(node)
        if (key := self._key_of_state(node)) is not None:
            self._note_key_read(key)
        elif not (target := self._resolve(node)):
            self._children(node)
        elif callee := callee_of(target) if target.rest else callee_in(target.variable.get()):
            with self._perhaps():  # a property, or a function that is handed to another
                self._follow(callee, callee.receiver, {})
        elif target.rest == ("step",) and type(target.variable.get()).__module__.startswith("stepkeeper."):
            self._read.append(self._uses.step)
        else:
            self._note_read(target.variable)
        if isinstance(node, ast.Subscript) and (holder := self._variable(node.value)):
            self._uses.of(holder).is_only_overwritten = False

    def _note_gradient_read(self, node: ast.expr | None) -> None:
        """If `node` is one, as `weight.grad` and `weight.grad.data` are."""
        while isinstance(node, ast.Attribute) and not self._is_after_backward:
            if node.attr == "grad" and isinstance(node.ctx, ast.Load):
                self._uses.reads_old_gradients = True
            node = node.value

    def _note_read(self, variable: Variable, is_harmless: bool = False, depth: int = 0) -> Use:
        use, value = self._uses.of(variable), variable.get()
        if variable.identity() not in self._bound:
            use.is_read_first = True
            use.is_read_below = use.is_read_below or (self._part is Part.REST and not self._calls)
        use.read_in.add(self._part)
        use.ends_as_it_began = False
        self._read.append(use)
        if self._part is not Part.REST and not is_harmless:
            self._uses.read_above.append(value)
        for callee in _callbacks_in(value):
            with self._perhaps():
                self._follow(callee, callee.receiver, {})
        # Code that is handed the whole object may change any attribute.
        is_instance = not isinstance(value, type | types.ModuleType) and is_open(value, self._in_state)
        if is_instance and depth < 2 and variable.path[0] not in self._names.rebound:
            for name in list(getattr(value, "__dict__", ())):
                if not self._uses.of(variable.attribute(name)).is_bound:
                    self._note_read(variable.attribute(name), is_harmless, depth + 1)
        return use

    def _iterate(self, node: ast.expr) -> None:
        variable = self._variable(node)
        if not (variable and callee_of(Target(variable, ("__iter__",)))):
            return self._visit(node)
        for method in ("__iter__", "__next__"):
            if callee := callee_of(Target(variable, (method,))):
                self._follow(callee, callee.receiver, {})

    def _nested(self, node: Any) -> None:
        inner = list(ast.walk(node))
        own = names_in(inner, ast.Store) | {each.arg for each in inner if isinstance(each, ast.arg)}
        for each in inner:
            if isinstance(each, ast.Nonlocal | ast.Global):
                own -= set(each.names)
        outer, self._names = self._names, self._names.hiding(own)
        with self._perhaps(), self._function():
            self._children(node)
        self._names = outer

    # Binding

    def _assign(self, targets: list[ast.expr], value: Any, is_in_place: bool = False) -> None:
        alias, start = self._variable(value), len(self._read)
        self._visit(value)
        sources, nodes = set(self._read[start:]), list(ast.walk(value)) if value else []
        called = {last_name(each.func) for each in nodes if isinstance(each, ast.Call)}
        is_clock = any(map(_CLOCKS.fullmatch, called)) or bool(self._names.clocks & names_in(nodes, ast.Load))
        operands = {self._uses.of(each.variable) for each in map(self._resolve, nodes) if each}  # type: ignore[arg-type]
        for target in targets:
            pairs = zip(getattr(target, "elts", [target]), getattr(value, "elts", [value]), strict=False)
            for entry, given in () if is_in_place else pairs:
                if self._key_of_state(entry) is not None and (variable := self._variable(given)):
                    self._uses.of(variable).is_put_in_state = True
            for use in self._bind(target, is_in_place):
                use.ends_as_it_began = not (is_in_place or self._conditions) and _is_literal(
                    value, use.variable.get()
                )
                use.note_value(sources, operands, is_clock, is_copy=bool(called & _COPIERS))
                if any(map(_REGISTERS_HOOK.fullmatch, called)):
                    use.is_handle = True
            is_entry = alias is not None and alias.scope is self._scopes.state
            if isinstance(target, ast.Name) and (target.id in self._names.aliases or is_entry):
                self._names.aliases[target.id] = alias
                self._names.clocks |= {target.id} if is_clock else set()

    def _bind(self, node: Any, is_in_place: bool = False) -> list[Use]:
        if isinstance(node, ast.Tuple | ast.List | ast.Starred):
            parts = [each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
            return [use for each in parts for use in self._bind(each)]
        if isinstance(node, ast.Name) and node.id in self._names.aliases:
            if is_in_place and (alias := self._names.aliases[node.id]):
                self._uses.of(alias).is_changed = True
            self._names.aliases[node.id] = None
            return []
        if isinstance(node, ast.Attribute):
            self._uses.attributes.add(node.attr)
        target = None if isinstance(node, ast.Subscript) else self._resolve(node, is_changed=True)
        if target is None or target.rest:
            self._store_into(node)
            return []
        use = self._uses.of(variable := target.variable)
        if variable != self._variable(node):
            use.is_read_unseen = True  # by the library whose object it is in
        use.is_bound, use.is_assigned = True, use.is_assigned or not is_in_place
        use.bound_in.add(self._part)
        use.ends_as_it_began = False
        self._bound.add(variable.identity())
        return [use]

    def _store_into(self, node: Any) -> None:
        if (key := self._key_of_state(node)) is not None:
            self._uses.assigned_keys.add(key)
        if not (isinstance(node, ast.Subscript) and (holder := self._variable(node.value))) or key:
            return self._load(node)
        use = self._uses.of(holder)
        is_overwrite = isinstance(node.slice, ast.Constant) and not self._conditions
        if use.is_only_overwritten is None or not is_overwrite:
            use.is_only_overwritten = is_overwrite and not use.read_in
        use.is_changed = True
        self._children(node)

    # Calls

    def _call(self, call: ast.Call) -> None:
        name, target = last_name(call.func), self._resolve(call.func)
        arguments = [*call.args, *(each.value for each in call.keywords)]
        first = self._variable(call.args[0]) if call.args else None
        self._uses.attributes.add(name)
        if target and all(each.arg != "generator" for each in call.keywords):
            self._uses.called.append((name, target.variable))
        self._note_gradient_read(getattr(call.func, "value", None))
        if name == "backward":
            self._is_after_backward = True
        if target and (callee := callee_of(target)):
            passed = [*callee.receiver, *map(self._pass, call.args)]
            self._follow(callee, passed, {each.arg: self._pass(each.value) for each in call.keywords})
        elif name in ("batches", "steps") and isinstance(call.func, ast.Attribute):
            self._part = Part.LOADER if self._part is Part.ABOVE else self._part
            self._block(arguments)
            self._part, self._uses.has_pass = Part.REST, True
        elif name == "super" and (own := next(iter(self._names.aliases.values()), None)):
            self._note_read(own)
        elif name == "len" and first:
            self._note_read(first, is_harmless=True)
        elif target:
            self._block(arguments)
            self._call_method(call, target, name)
            if name in _CHANGERS_OF_FIRST_ARGUMENT and first:
                self._uses.of(first).is_changed = True
        else:
            self._children(call)

    def _call_method(self, call: ast.Call, target: Target, name: str) -> None:
        if name in _CHANGERS and len(target.rest) > 1 and isinstance(call.func, ast.Attribute):
            inner = self._resolve(call.func.value, is_changed=True)
            if inner and not inner.rest and type(inner.variable.get()) in (list, dict, set):
                target = Target(inner.variable, (name,))
        variable, value = target.variable, target.variable.get()
        for keyword in call.keywords if value is self._state else ():
            self._uses.assigned_keys.add(keyword.arg or "")
            if given := self._variable(keyword.value):
                self._uses.of(given).is_put_in_state = True
        # An environment's generator outlasts its `reset`.
        if target.rest == (name,) and name in _RESETTERS and not hasattr(type(value), "step"):
            self._bound.add(variable.identity())
            self._uses.of(variable).is_reset = True
        use = self._note_read(variable, is_harmless=name in _HARMLESS)
        if target.rest and (name in _CHANGERS or _IN_PLACE.fullmatch(name)):
            use.is_changed, use.is_only_overwritten = True, False
            use.is_extended = use.is_extended or name in _EXTENDERS

    def _pass(self, argument: ast.expr) -> Variable | None:
        """The variable that a parameter will stand for. It counts as read only if the function reads it."""
        if (variable := self._variable(argument)) is None:
            self._visit(argument)
        return variable

    def _follow_job(self, job: Any) -> None:
        holder = self._scopes.holding(getattr(job, "__self__", job), self._site.frame)
        if callee := callee_in(job) or callee_of(Target(holder, ())):
            self._follow(callee, [holder] * len(callee.receiver), {})

    def _follow(
        self, callee: Callee, passed: Sequence[Variable | None], by_name: Mapping[str | None, Variable | None]
    ) -> None:
        function, code = callee.function, callee.function.__code__
        definition = definition_of(code)
        self._calls_left -= 1
        has_room = len(self._calls) < _MAX_DEPTH and self._calls_left > 0
        can_follow = definition and function not in self._calls and has_room
        arguments = dict(zip(code.co_varnames[: code.co_argcount], passed, strict=False))
        arguments |= {name: each for name, each in by_name.items() if name in code.co_varnames}
        for each in (*passed, *by_name.values()):
            if each and not (can_follow and each in arguments.values()):
                self._note_read(each)
        if not can_follow:
            return
        outer, self._names = self._names, names_of_function(self._scopes, function, self._site.frame)
        self._names.aliases.update(mutable_defaults(function) | arguments)
        self._calls.append(function)
        with self._function():
            self._block(definition.body if isinstance(definition.body, list) else [definition.body])
        self._calls.pop()
        self._names = outer


def _callbacks_in(value: Any) -> list[Callee]:
    """The user's functions in a list or a dict, such as one of lists by event."""

    def items(each: Any) -> Iterable[tuple[Any, Any]]:
        is_small = isinstance(each, list | tuple | dict) and len(each) <= _FEW
        return (each.items() if isinstance(each, dict) else enumerate(each)) if is_small else ()

    inside = [each for path, each in itertools.islice(walk(value, items), 4 * _FEW) if path]
    return [callee for each in inside if (callee := callee_in(each))]


def _is_literal(node: ast.expr, value: Any) -> bool:
    """Whether `node` is a literal that spells `value`."""
    try:
        literal = ast.literal_eval(node)
    except ValueError:
        return False
    is_empty = isinstance(literal, list | dict | tuple) and not literal
    return type(literal) is type(value) and (not value if is_empty else repr(literal) == repr(value))
