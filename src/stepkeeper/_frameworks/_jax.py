"""JAX's arrays, random keys and pytrees."""

import functools
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, SupportsFloat

import jax
import numpy as np
from jax import tree_util

from ._adapter import Adapter, Attributes, Described, Node, Stored
from ._numpy import stored_as
from ._registry import adapter
from ._scalars import NotAScalarError, Pending


class JaxAdapter(Adapter):
    library = "jax"
    is_immutable = True

    def is_array(self, kind: type) -> bool:
        return issubclass(kind, jax.Array) or kind.__name__ == "PRNGKeyArray"

    def describe(self, array: Any) -> Described:
        if array.is_deleted():
            raise TypeError("it was donated to a jitted function; put that function's result in the state")
        if not array.is_fully_addressable:
            raise TypeError("it is spread over several JAX processes")
        extra: Node = {"weak": True} if getattr(array, "weak_type", False) else {}
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            extra = {"prng": str(jax.random.key_impl(array))}
            array = jax.random.key_data(array)
        dtype, shape, details = stored_as(array.dtype, array.shape)
        # JAX arrays are never tied: they cannot change, and one buffer in two places could not be donated.
        return Described(dtype, shape, array, object(), details | extra)

    def copy(self, sources: list[Any], targets: list[Any]) -> None:
        for source in sources:
            source.copy_to_host_async()
        adapter("numpy").copy([np.asarray(source) for source in sources], targets)

    def capture_scalar(self, array: Any) -> SupportsFloat:
        if array.size != 1 or array.dtype.kind == "c":
            raise NotAScalarError(f"{array.dtype} of shape {array.shape}")
        return Pending(array.copy())  # it cannot change, but a later step may donate its buffer

    def build(self, stored: Stored, node: Node, like: Any, place: bool) -> Any:
        host = adapter("numpy").build(stored, node, None, False)
        if jax.dtypes.canonicalize_dtype(host.dtype) != host.dtype:
            raise LookupError(f"it is {host.dtype}, which JAX would narrow unless jax_enable_x64 is set")
        array = jax.device_put(host)
        if node.get("weak"):
            # A weak type yields to the other operand's, so losing it could change later results.
            # `full_like` passes the weakness on, but takes only one value at a time.
            weaken = functools.partial(jax.lax.full_like, jax.numpy.asarray(host.dtype.type().item()))
            weak = jax.vmap(weaken)(array.reshape(-1)).reshape(array.shape)
            array = weak if weak.dtype == array.dtype else array
        if "prng" in node:
            array = jax.random.wrap_key_data(array, impl=node["prng"])
        return jax.device_put(array, like.sharding) if getattr(like, "committed", False) else array

    def form_of(self, array: Any) -> Hashable | None:
        is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
        # One that is committed to its devices goes back to where its live counterpart is.
        if is_key or array.is_deleted() or array.committed or not array.is_fully_addressable:
            return None
        return array.dtype, array.shape, array.weak_type

    def address_of(self, array: Any) -> int:
        return id(array)

    def stack(self, arrays: list[Any]) -> Any:
        # On the host, since `jnp.stack` compiles a program with an argument for each array.
        return jax.device_put(np.array(jax.device_get(arrays), arrays[0].dtype))

    def unstack(self, stack: Any, node: Node) -> list[Any]:
        return list(stack)

    def split(self, value: Any) -> tuple[str, dict[str, Any]] | None:
        if isinstance(value, tuple | list) or tree_util.all_leaves([value]):
            return None
        children, _ = _children(value)
        names = [tree_util.keystr(path).strip(".[]'<>").removeprefix("flat index ") for path, _ in children]
        if len(set(names)) < len(names):
            names = [str(index) for index in range(len(names))]
        return type(value).__qualname__, dict(zip(names, (child for _, child in children), strict=True))

    def join(self, kind: str, parts: dict[str, Any], like: Any) -> Any:
        live = self.split(like) if type(like).__qualname__ == kind else None
        if live is None or list(live[1]) != list(parts):
            stored = f"a pytree {kind} of {list(parts)}"
            raise LookupError(f"the checkpoint has {stored}, and the state has no such")
        return tree_util.tree_unflatten(_children(like)[1], parts.values())

    def refiller(self, live: Any, joined: Any) -> Callable[[], None] | None:
        return functools.partial(_refill, live, joined) if _is_mutable(live) else None

    def platform(self) -> dict[str, str]:
        return {"jax": jax.__version__}

    def attributes_of(self, value: Any) -> Iterator[tuple[str, Attributes]]:
        """What `train()` and `eval()` set in a flax nnx model."""
        if (nnx := sys.modules.get("flax.nnx")) and isinstance(value, nnx.Module):
            for path, part in nnx.iter_graph(value):
                if isinstance(part, nnx.Module):
                    yield ".".join(map(str, path)), Attributes(vars(part), lambda _, flag: type(flag) is bool)


def _is_mutable(value: Any) -> bool:
    """Whether `value` is a pytree whose children are attributes that a program may assign to."""
    if isinstance(value, tuple | list | dict) or tree_util.all_leaves([value]):
        return False
    is_frozen = getattr(getattr(value, "__dataclass_params__", None), "frozen", False)
    return _is_variable(value) or not (
        is_frozen or isinstance(value, Mapping) or not hasattr(value, "__dict__")
    )


def _is_variable(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("flax.nnx"), "Variable", ()))


def _refill(live: Any, new: Any) -> Any:
    """Returns `live` with the values of `new`, or else `new`. Other objects may share what is in `live`."""
    if type(live) is not type(new) or live is new:
        return new
    if _is_variable(live):
        live.update_from_state(new)
    elif _is_mutable(live):
        vars(live).update({name: _refill(vars(live).get(name), each) for name, each in vars(new).items()})
    elif type(live) is dict and live.keys() == new.keys():
        live.update({key: _refill(live[key], each) for key, each in new.items()})
    elif type(live) is list and len(live) == len(new):
        live[:] = map(_refill, live, new, strict=False)
    elif isinstance(live, tuple) and len(live) == len(new):
        return tuple.__new__(type(live), map(_refill, live, new, strict=False))
    else:
        return new
    return live


def _children(value: Any) -> Any:
    return tree_util.tree_flatten_with_path(value, is_leaf=lambda child: child is not value)


ADAPTER = JaxAdapter()
