"""Going through statements in the order in which they run, and knowing what is surely bound by then."""

import ast
import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from ._syntax import FUNCTIONS

_COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


class ControlFlow:
    """It goes through the code once. A loop inside is taken to run at least once."""

    def __init__(self) -> None:
        self._bound: set[Hashable] = set()
        self._bound_if: dict[str, set[Hashable]] = {}  # by the text of a condition
        self._conditions = 0  # that the code at hand stands under
        self._has_left = False  # by `continue`, `return` or the like
        self._returns: list[set[Hashable]] = []  # what was bound at each `return` of this function

    def _load(self, node: Any) -> None:
        raise NotImplementedError

    def _bind(self, node: Any) -> object:
        raise NotImplementedError

    def _assign(self, targets: list[ast.expr], value: Any, is_in_place: bool = False) -> None:
        raise NotImplementedError

    def _call(self, call: ast.Call) -> None:
        raise NotImplementedError

    def _iterate(self, node: ast.expr) -> None:
        raise NotImplementedError

    def _nested(self, node: Any) -> None:
        raise NotImplementedError

    def _block(self, statements: Sequence[ast.AST]) -> None:
        for statement in statements:
            self._visit(statement)

    def _children(self, node: ast.AST) -> None:
        self._block(list(ast.iter_child_nodes(node)))

    def _visit(self, node: Any) -> None:
        match node:
            case ast.Assign(targets=targets, value=value):
                self._assign(targets, value)
            case ast.AnnAssign(target=target, value=value) | ast.NamedExpr(target=target, value=value):
                self._assign([target] if value else [], value)
            case ast.AugAssign(target=target, value=value):
                self._load(target)
                self._assign([target], value, is_in_place=True)
            case ast.If():
                self._if(node)
            case ast.For() | ast.AsyncFor() | ast.While():
                self._loop(node)
            case ast.Try():
                self._either([[*node.body, *node.orelse], *([each] for each in node.handlers)])
                self._block(node.finalbody)
            case ast.Match(subject=subject, cases=cases):
                self._visit(subject)
                self._either([[each] for each in cases])
            case ast.Return() | ast.Raise() | ast.Continue() | ast.Break():
                self._children(node)
                if isinstance(node, ast.Return):
                    self._returns.append(set(self._bound))
                self._has_left = True
            case ast.Call():
                self._call(node)
            case ast.Name(ctx=ast.Load()) | ast.Attribute(ctx=ast.Load()) | ast.Subscript(ctx=ast.Load()):
                self._load(node)
            case ast.Name() | ast.Attribute() | ast.Subscript():
                self._bind(node)
            case _ if isinstance(node, FUNCTIONS | _COMPREHENSIONS):
                self._nested(node)
            case ast.AST() if not isinstance(node, ast.ClassDef):
                self._children(node)

    def _if(self, node: ast.If) -> None:
        """What one `if` binds is there in a later one with the same condition."""
        self._visit(node.test)
        condition = ast.unparse(node.test)
        outcomes = self._either([node.body, node.orelse], self._bound_if.get(condition, set()))
        self._bound_if[condition] = outcomes[0]

    def _either(
        self, branches: Sequence[Sequence[ast.AST]], bound_in_first: set[Hashable] | None = None
    ) -> list[set[Hashable]]:
        """Returns what is bound at the end of each branch."""
        before, had_left, outcomes, going_on = self._bound, self._has_left, [], []
        self._conditions += 1
        for branch in branches:
            self._bound, self._has_left, bound_in_first = before | (bound_in_first or set()), False, None
            self._block(branch)
            outcomes.append(self._bound)
            if not self._has_left:
                going_on.append(self._bound)
        self._conditions -= 1
        self._bound = set.intersection(*going_on) if going_on else before
        self._has_left = had_left or not going_on
        return outcomes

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

    @contextlib.contextmanager
    def _perhaps(self) -> Iterator[None]:
        """What the block binds is not surely bound after it."""
        before, has_left = set(self._bound), self._has_left
        self._conditions += 1
        yield
        self._conditions -= 1
        self._bound, self._has_left = before, has_left

    @contextlib.contextmanager
    def _function(self) -> Iterator[None]:
        """The block is the body of a function, which its `return` leaves."""
        outer = self._returns, self._has_left, self._bound_if
        self._returns, self._has_left, self._bound_if = [], False, {}
        yield
        self._bound = set.intersection(self._bound, *self._returns)
        self._returns, self._has_left, self._bound_if = outer
