"""The user's variables: where they live, and how to read and assign them from outside."""

import contextlib
import inspect
import itertools
import sys
import types
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from stepkeeper._base import is_user_module
from stepkeeper.checkpoint import walk

UNBOUND: Any = object()


class Scope:
    """A module's variables. Its label is the same in the next process."""

    is_in_reach = True  # of a name that the user could give to `run.carry`

    def __init__(self, label: str, values: dict[str, Any]) -> None:
        self.label, self._values = label, values

    def values(self) -> dict[str, Any]:
        return self._values

    def assign(self, name: str, value: Any) -> None:
        self._values[name] = value


class FrameScope(Scope):
    """A function's variables, while it runs. Each call of that function takes it over.

    The frame is looked up on the stack each time. Holding it would keep all its variables alive after it has
    returned, and with them perhaps a loop that should have been closed.
    """

    def __init__(self, label: str) -> None:
        self.label = label
        self.frame_key: tuple[int, types.CodeType] | None = None

    def values(self) -> dict[str, Any]:
        frame = self._frame()
        return dict(frame.f_locals) if frame else {}

    def assign(self, name: str, value: Any) -> None:
        if frame := self._frame():
            frame.f_locals[name] = value

    def _frame(self) -> types.FrameType | None:
        frame, (identity, code) = sys._getframe(2), self.frame_key or (0, None)
        while frame.f_code is not code or id(frame) != identity:
            if frame.f_back is None:
                return None
            frame = frame.f_back
        return frame


class ClosureScope(Scope):
    """What a function has captured from another that has returned."""

    is_in_reach = False

    def __init__(self, label: str, function: Any) -> None:
        self.label = label
        self._cells = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))

    def values(self) -> dict[str, Any]:
        values = {}
        for name, cell in self._cells.items():
            with contextlib.suppress(ValueError):  # it has no value yet
                values[name] = cell.cell_contents
        return values

    def assign(self, name: str, value: Any) -> None:
        self._cells[name].cell_contents = value


class Variable(NamedTuple):
    """A name, or an attribute that a name leads to, such as `self.best_loss`."""

    scope: Scope
    path: tuple[str, ...]

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def key(self) -> str:
        """Its name in a checkpoint."""
        return f"{self.scope.label}: {self.name}"

    @property
    def owner(self) -> Variable | None:
        return Variable(self.scope, self.path[:-1]) if len(self.path) > 1 else None

    def identity(self) -> Hashable:
        """Equal for two spellings of one attribute."""
        holder = self.owner.get() if self.owner else UNBOUND
        if holder is UNBOUND:
            return self.key
        return (
            f"{holder.__name__}: {self.path[-1]}" if inspect.ismodule(holder) else (id(holder), self.path[-1])
        )

    def with_owners(self) -> list[Variable]:
        return [Variable(self.scope, self.path[:end]) for end in range(1, len(self.path) + 1)]

    def attribute(self, name: str) -> Variable:
        return Variable(self.scope, (*self.path, name))

    def get(self) -> Any:
        value = self.scope.values().get(self.path[0], UNBOUND)
        for name in self.path[1:]:
            value = attribute_of(value, name)
        return value

    def set(self, value: Any) -> None:
        if self.owner is None:
            self.scope.assign(self.path[0], value)
        elif (holder := self.owner.get()) is not UNBOUND:
            setattr(holder, self.path[-1], value)


def attribute_of(owner: Any, name: str) -> Any:
    """Without running a property. UNBOUND if there is no such attribute, or only a method."""
    found = inspect.getattr_static(owner, name, UNBOUND) if owner is not UNBOUND else UNBOUND
    try:
        if isinstance(found, types.MemberDescriptorType):
            return getattr(owner, name, UNBOUND)
    except ReferenceError:  # a weak proxy of something that has gone
        return UNBOUND
    is_of_class = hasattr(type(found), "__get__") and name not in getattr(owner, "__dict__", ())
    return UNBOUND if is_of_class else found


def frames_from(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def objects_in_reach(stack: types.FrameType | None) -> Iterator[Any]:
    """The values of the user's variables, and what the user's objects among them hold."""
    values: list[Any] = []
    for frame in frames_from(stack):
        if is_user_module(frame.f_globals.get("__name__")):
            values += [*frame.f_locals.values(), *frame.f_globals.values()]
    found = walk(
        values, lambda each: enumerate(each) if each is values else _holdings(each), breadth_first=True
    )
    near = itertools.takewhile(lambda each: len(each[0]) <= 4, found)
    for _, each in itertools.islice(near, len(values) + 2000):
        yield each


def _holdings(value: Any) -> Iterable[tuple[Any, Any]]:
    if type(value) in (list, tuple) and len(value) <= 32:
        return enumerate(value)
    is_open = is_user_module(type(value).__module__) or type(value) is types.SimpleNamespace
    holder = getattr(value, "__dict__", None) if is_open else value
    return list(holder.items()) if type(holder) is dict and len(holder) <= 100 else ()


class Scopes:
    def __init__(self, state: Any) -> None:
        self._by_label: dict[str, Scope] = {}
        self.state = Scope("the state", state)  # for an object that the program reaches only by its key

    def variable(self, frame: types.FrameType, name: str) -> Variable:
        """What `name` means in the code that `frame` runs."""
        code = frame.f_code
        if name in code.co_freevars and (outer := self._in_enclosing_frame(code, name, frame)):
            return outer
        is_function = code.co_flags & inspect.CO_OPTIMIZED
        if name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            return Variable(self.of_frame(frame), (name,))
        if is_function or (name not in frame.f_locals and name in frame.f_globals):
            return Variable(self.of_globals(frame.f_globals), (name,))
        return Variable(self.of_frame(frame), (name,))

    def nearest(self, frame: types.FrameType, name: str) -> Variable:
        """For a name in a warning: a caller's variable, an entry of the state, or a helper's global."""
        own = [
            each
            for each in frames_from(frame)
            if each is frame or is_user_module(each.f_globals.get("__name__"))
        ]
        for each in own:
            if (variable := self.variable(each, name)).get() is not UNBOUND:
                return variable
        if name in self.state.values():
            return Variable(self.state, (name,))
        modules = [
            vars(each)
            for key, each in list(sys.modules.items())
            if type(each) is types.ModuleType and is_user_module(key)
        ]
        having = [values for values in modules if name in values]
        return (
            Variable(self.of_globals(having[0]), (name,)) if len(having) == 1 else self.variable(frame, name)
        )

    def captured(self, function: Any, name: str, stack: types.FrameType) -> Variable:
        """What `name` means in a nested function that is not running."""
        closure = ClosureScope(f"{function.__qualname__}.<closure>", function)
        outer = self._in_enclosing_frame(function.__code__, name, stack)
        if outer and outer.get() is closure.values().get(name, UNBOUND):
            return outer
        return Variable(closure, (name,))

    def holding(self, value: Any, frame: types.FrameType) -> Variable:
        """A variable for an object that is known without one, such as a job."""
        for scope in (self.of_frame(frame), self.of_globals(frame.f_globals)):
            for name, each in list(scope.values().items()):
                if each is value:
                    return Variable(scope, (name,))
        scope = Scope(f"a {type(value).__name__}", {"self": value})
        scope.is_in_reach = False
        return Variable(scope, ("self",))

    def of_globals(self, values: dict[str, Any]) -> Scope:
        label = str(values.get("__name__"))
        return self._by_label.setdefault(label, Scope(label, values))

    def of_frame(self, frame: types.FrameType) -> Scope:
        if not frame.f_code.co_flags & inspect.CO_OPTIMIZED and frame.f_locals is frame.f_globals:
            return self.of_globals(frame.f_globals)
        label = f"{frame.f_code.co_qualname}()"
        scope = self._by_label.setdefault(label, FrameScope(label))
        assert isinstance(scope, FrameScope)
        scope.frame_key = id(frame), frame.f_code
        return scope

    def _in_enclosing_frame(self, code: types.CodeType, name: str, stack: types.FrameType) -> Variable | None:
        for frame in frames_from(stack):
            if name in frame.f_code.co_cellvars and code.co_qualname.startswith(
                f"{frame.f_code.co_qualname}."
            ):
                return Variable(self.of_frame(frame), (name,))
        return None
