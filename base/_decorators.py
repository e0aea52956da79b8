"""Wrapping a function in a context manager, also a coroutine or a generator, and unwrapping a partial."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, aclosing, suppress
from typing import Any, cast


def inside_partials(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def wrapped_in[F: Callable[..., Any]](
    context: Callable[[], AbstractContextManager[None, Any]], function: F
) -> F:
    """Wrap `function` so that `context()` covers all of each call, awaited or iterated as it may be."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with context():
            return function(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        with context():
            return await function(*args, **kwargs)

    def iterate(*args: Any, **kwargs: Any) -> Any:
        with context():
            return (yield from function(*args, **kwargs))

    async def iterate_async(*args: Any, **kwargs: Any) -> Any:
        # There is no `yield from` for these, so what is sent or thrown in is passed on by hand.
        with context(), suppress(StopAsyncIteration):
            async with aclosing(function(*args, **kwargs)) as items:
                step = items.asend(None)
                while True:
                    item = await step
                    try:
                        step = items.asend((yield item))
                    except GeneratorExit:
                        raise
                    except BaseException as error:
                        step = items.athrow(error)

    wrapper: Callable[..., Any] = call
    if inspect.iscoroutinefunction(function):
        wrapper = call_async
    elif inspect.isgeneratorfunction(function):
        wrapper = iterate
    elif inspect.isasyncgenfunction(function):
        wrapper = iterate_async
    return cast(F, functools.wraps(function)(wrapper))
