"""The attributes that a `state_dict` of the user's leaves out, going by its source."""

import ast
import functools
import inspect
from typing import Any

from stepkeeper._base import is_user_module
from stepkeeper._frameworks import parts_of, registered
from stepkeeper.checkpoint import is_loader

from ._syntax import definition_of

# Among the attributes that a function uses, this stands for all of them.
_ALL = "__dict__"


def may_leave_out(owner: Any) -> bool:
    """Whether only a `state_dict` of the user's saves it.

    A model's attributes are saved as its hidden state, and a loader's with the place in the data.
    """
    kind = type(owner)
    if not (is_user_module(kind.__module__) and hasattr(kind, "state_dict")):
        return False
    return not (registered(kind) or is_loader(owner)) and parts_of(owner) is None


def is_left_out(owner: Any, name: str) -> bool:
    """Whether `owner` has a `state_dict` that surely does not save the attribute `name`."""
    kind: Any = type(owner)
    return may_leave_out(owner) and _mentioned_by_state_methods(kind).isdisjoint((_ALL, name))


@functools.lru_cache(maxsize=256)
def _mentioned_by_state_methods(kind: type) -> frozenset[str]:
    """Also by the user's methods and properties that they use in turn."""
    mentioned = {"state_dict", "load_state_dict"}
    pending = list(mentioned)
    while pending:
        name = pending.pop()
        for base in kind.__mro__:
            if name not in vars(base):
                continue
            if is_user_module(base.__module__):
                found = _attributes_of_self(vars(base)[name])
                pending += found - mentioned
                mentioned |= found
            elif name == "state_dict":
                code = _code_of(vars(base)[name])
                mentioned.update(code.co_names if code else [_ALL])
    return frozenset(mentioned)


def _attributes_of_self(member: Any) -> set[str]:
    if isinstance(member, property):
        return _attributes_of_self(member.fget) | _attributes_of_self(member.fset)
    if isinstance(member, staticmethod | classmethod) or not callable(member):
        return set()
    code = _code_of(member)
    if not (code and code.co_argcount and (definition := definition_of(code))):
        return {_ALL}
    nodes = list(ast.walk(definition))
    selves = {node for node in nodes if isinstance(node, ast.Name) and node.id == code.co_varnames[0]}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    if selves - {node.value for node in attributes}:  # it is handed to other code, as in `vars(self)`
        return {_ALL}
    return {node.attr for node in attributes}  # of any object, so that `super().load()` counts too


def _code_of(function: Any) -> Any:
    return getattr(inspect.unwrap(function), "__code__", None)
