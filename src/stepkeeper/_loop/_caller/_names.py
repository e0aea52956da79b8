"""What the names in the user's code refer to right now, as far as that shows without running anything."""

import ast
import functools
import inspect
import types
from collections.abc import Callable, Collection, Container, Hashable
from typing import Any, NamedTuple

from stepkeeper._base import inside_partials, is_user_module
from stepkeeper._frameworks import array_adapter, stateful
from stepkeeper.checkpoint import Pickled, is_record

from ._left_out import is_left_out
from ._scopes import UNBOUND, Scope, Scopes, Variable, attribute_of


class Names:
    """Those of one function. A local of a function that is not running is known only as an alias."""

    def __init__(self, outer: Callable[[str], Variable | None], aliases: dict[str, Variable | None]) -> None:
        self._outer, self.aliases = outer, aliases
        self.rebound: Collection[str] = ()  # by the loop, so that today's value tells nothing
        self.clocks: set[str] = set()  # locals that hold a clock reading

    def __call__(self, name: str) -> Variable | None:
        return self.aliases[name] if name in self.aliases else self._outer(name)

    def hiding(self, names: set[str]) -> Names:
        inner = Names(self, dict.fromkeys(names))
        inner.rebound = self.rebound
        return inner


def names_of_frame(scopes: Scopes, frame: types.FrameType) -> Names:
    return Names(functools.partial(scopes.variable, frame), {})


def names_of_function(scopes: Scopes, function: Any, stack: types.FrameType) -> Names:
    code = function.__code__

    def outer(name: str) -> Variable:
        if name in code.co_freevars:
            return scopes.captured(function, name, stack)
        return Variable(scopes.of_globals(function.__globals__), (name,))

    return Names(outer, dict.fromkeys((*code.co_varnames, *code.co_cellvars)))


def mutable_defaults(function: Any) -> dict[str, Variable]:
    """A default argument that is a list or a dict lasts from call to call."""
    code = function.__code__
    defaults = zip(
        reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False
    )
    scope = Scope(
        f"{function.__qualname__}'s defaults",
        {name: each for name, each in defaults if type(each) in (list, dict)},
    )
    scope.is_in_reach = False
    return {name: Variable(scope, (name,)) for name in scope.values()}


class Target(NamedTuple):
    """For `self.model.fc.weight`: the variable `self.model`, and the rest."""

    variable: Variable
    rest: tuple[str, ...]


def resolve(
    node: ast.expr,
    names: Names,
    in_state: Container[Hashable],
    entry: Callable[[ast.expr], Variable | None],
    is_changed: bool,
) -> Target | None:
    """None unless `node` is a name or an `entry` of the state, or a chain of attributes on one.

    A library's object is one variable, except for what the program's own code `is_changed` in it.
    """
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    root = node.id if isinstance(node, ast.Name) else None
    if (variable := names(root) if root else entry(node)) is None:
        return None
    found, is_reached = Target(variable, tuple(attributes)), True
    for at, name in enumerate(() if root in names.rebound else attributes, 1):
        owner, variable = variable.get(), variable.attribute(name)
        child = attribute_of(owner, name)
        is_new = child is UNBOUND and not hasattr(owner if isinstance(owner, type) else type(owner), name)
        is_ours = id(child) in in_state and id(owner) not in in_state
        is_variable = is_open(owner, in_state) or _is_unsaved_attribute(owner, name, in_state)
        if is_reached and (is_ours or (is_variable and (child is not UNBOUND or is_new))):
            found = Target(variable, tuple(attributes[at:]))
            continue
        is_missing = child is UNBOUND and not (is_new and isinstance(owner, types.FunctionType))
        if is_missing or id(owner) in in_state or not _may_hold_variables(owner):
            break
        if is_reached := is_open(child, in_state) or (is_changed and at == len(attributes)):
            found = Target(variable, tuple(attributes[at:]))
    return found


def _is_unsaved_attribute(owner: Any, name: str, in_state: Container[Hashable]) -> bool:
    """Of an object in the state. Pickle stores every attribute, whatever a `state_dict` does."""
    return id(owner) in in_state and (Pickled, id(owner)) not in in_state and is_left_out(owner, name)


def _may_hold_variables(value: Any) -> bool:
    is_ours = type(value).__module__.startswith(("stepkeeper.", "tqdm."))
    return not (is_ours or isinstance(value, types.ModuleType | type) or array_adapter(type(value)))


def is_open(value: Any, in_state: Container[Hashable]) -> bool:
    """Whether the attributes of `value` are variables of their own, as those of a trainer class are."""
    if isinstance(value, types.ModuleType):
        return is_user_module(value.__name__)
    if isinstance(value, type):
        return is_user_module(value.__module__)
    is_plain = is_record(type(value)) or is_user_module(type(value).__module__)
    is_container = isinstance(value, list | tuple | dict | set)
    return is_plain and not is_container and id(value) not in in_state and stateful(value) is None


class Callee(NamedTuple):
    function: Any
    receiver: list[Variable | None]  # what `self` is, for a method


def callee_of(target: Target) -> Callee | None:
    """The user's own function that calling `target` runs."""
    value = target.variable.get()
    if len(target.rest) > 1 or value is UNBOUND:
        return None
    if target.rest:
        return _method(target.variable, value, target.rest[0])
    return (
        callee_in(value)
        or _method(target.variable, value, "__call__")
        or _method(target.variable, value, "forward")
    )


def callee_in(value: Any) -> Callee | None:
    value = inside_partials(value)
    if isinstance(value, types.MethodType):
        function = _users_function(value.__func__)
        return function and Callee(function, [None])
    function = _users_function(value)
    return function and Callee(function, [])


def _method(variable: Variable, value: Any, name: str) -> Callee | None:
    found = inspect.getattr_static(value if isinstance(value, type) else type(value), name, None)
    if isinstance(value, type):  # `cls` is the class itself, and calling it makes a new object
        function = _users_function(getattr(found, "__func__", None))
        return function and Callee(function, [variable] if isinstance(found, classmethod) else [])
    if isinstance(found, staticmethod | classmethod):
        return callee_in(getattr(type(value), name))
    function = _users_function(found.fget if isinstance(found, property) else found)
    return function and Callee(function, [variable])


def _users_function(value: Any) -> Any:
    """Past any decorators, such as `torch.no_grad` and `jax.jit`."""
    for _ in range(10):
        if not callable(value) or (inner := attribute_of(value, "__wrapped__")) is UNBOUND:
            break
        value = inner
    is_function = isinstance(value, types.FunctionType)
    return value if is_function and is_user_module(value.__globals__.get("__name__")) else None
