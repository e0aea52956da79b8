"""numpy's arrays, scalars and random generators."""

import ast
import functools
import operator
from collections.abc import Sequence
from typing import Any, SupportsFloat

import numpy as np
from numpy.typing import NDArray

from stepkeeper._base import CORES, in_parallel

from ._adapter import Adapter, Described, Node, Stateful, StateObjects, Stored, dense_order
from ._dtypes import DTYPES
from ._placement import Placement
from ._scalars import NotAScalarError, plain_number

# An array this large is copied by all cores.
_PARALLEL_BYTES = 4 << 20


@functools.lru_cache(maxsize=256)
def dtype_name(dtype: np.dtype[Any]) -> str:
    """A key of DTYPES, or else a spelling that `named_dtype` reads."""
    if dtype.hasobject or dtype.kind == "T":
        raise TypeError(f"its dtype, {dtype}, holds Python objects")
    if dtype.type.__module__.startswith("ml_dtypes") or (dtype.name in DTYPES and dtype.isnative):
        return dtype.name
    return repr(np.lib.format.dtype_to_descr(dtype))


def named_dtype(name: str) -> np.dtype[Any]:
    if not name.isidentifier():
        return np.lib.format.descr_to_dtype(ast.literal_eval(name))
    if name not in DTYPES or DTYPES[name].carrier.name != name:
        import ml_dtypes  # noqa: F401 (teaches numpy bfloat16 and the like)
    return np.dtype(name)


def stored_as(dtype: np.dtype[Any], shape: tuple[int, ...]) -> tuple[str, tuple[int, ...], Node]:
    name = dtype_name(dtype)
    return (name, shape, {}) if name in DTYPES else ("uint8", (*shape, dtype.itemsize), {"dtype": name})


def typed(memory: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Stored memory, seen as the array that it was."""
    if dtype.hasobject:
        raise ValueError("a stored array cannot hold Python objects")
    shape = memory.shape if dtype_name(dtype) in DTYPES else memory.shape[:-1]
    return memory if memory.dtype == dtype else np.ndarray(shape, dtype, memory.reshape(-1))


def _address_of(array: Any) -> int:
    """Reading an address is slow, so an id stands for it unless the array is a view of part of another."""
    if (base := array.base) is None or type(array) is np.void or not array.size:
        return id(array)
    may_be_whole = type(base) is np.ndarray and base.shape == array.shape
    if may_be_whole and base.__array_interface__ == array.__array_interface__:
        return id(base)
    return int(array.ctypes.data)


class NumpyAdapter(Adapter):
    library = "numpy"

    form_of = staticmethod(operator.attrgetter("__class__", "dtype", "shape", "strides"))
    address_of = staticmethod(_address_of)

    def is_array(self, kind: type) -> bool:
        return kind in (np.ndarray, np.memmap) or issubclass(kind, np.generic)

    def describe(self, array: Any) -> Described:
        source = np.asarray(array)
        dtype, shape, details = stored_as(source.dtype, source.shape)
        if isinstance(array, np.generic):
            return Described(dtype, shape, source, id(source), {**details, "scalar": True})
        if not source.flags.c_contiguous and (order := dense_order(source.shape, source.strides)):
            details["order"] = order
        identity: Any = _address_of(source)
        if identity not in (id(source), id(source.base)):
            identity = identity, source.dtype, source.shape, source.strides
        return Described(dtype, shape, source, identity, details)

    def copy(self, sources: list[Any], targets: list[Any]) -> None:
        pieces: list[tuple[Any, Any]] = []
        for source, memory in zip(sources, targets, strict=True):
            target = typed(memory, source.dtype)
            if source.nbytes < _PARALLEL_BYTES or not source.ndim:
                target[...] = source
                continue
            if source.flags.c_contiguous:
                source, target = source.reshape(-1), target.reshape(-1)
            pieces += zip(np.array_split(target, CORES), np.array_split(source, CORES), strict=True)
        in_parallel(lambda piece: np.copyto(*piece), pieces, CORES)

    def view(self, target: Any, like: Any) -> Any:
        return typed(target, like.dtype)

    def is_on_host(self, source: Any) -> bool:
        return True

    def capture_scalar(self, array: Any) -> SupportsFloat:
        if array.size != 1:
            raise NotAScalarError(f"one of shape {array.shape}")
        return plain_number(array.item())

    def build(self, stored: Stored, node: Node, like: Any, place: bool) -> Any:
        array = typed(stored.whole(), named_dtype(node.get("dtype", stored.dtype)))
        if order := node.get("order"):
            array = np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))
        return array[()] if node.get("scalar") else array

    def is_writable(self, array: Any) -> bool:
        return isinstance(array, np.ndarray) and array.flags.writeable

    def write(self, array: Any, value: Any) -> None:
        array[...] = value

    def placement(self, array: Any) -> Placement | None:
        if type(array) is np.void:  # a record, which is the one scalar that can be a view
            array = np.asarray(array)
        if not isinstance(array, np.ndarray) or not array.nbytes or array.dtype.hasobject:
            return None
        return Placement("cpu", array.ctypes.data, array.shape, array.strides, array.itemsize)

    def raw_bytes(self, array: Any) -> Any:
        return np.asarray(array).ravel("K").view(np.uint8)

    def view_of_bytes(self, raw: Any, offset: int, strides: Sequence[int], like: Any) -> Any:
        view = np.ndarray(like.shape, like.dtype, np.asarray(raw), offset, strides)
        return view[()] if type(like) is np.void else view

    def stack(self, arrays: list[Any]) -> Any:
        return np.array(arrays, arrays[0].dtype)

    def unstack(self, stack: Any, node: Node) -> list[Any]:
        if node.get("scalar") and stack.dtype.kind != "V":  # a record would be a view of the stack
            return list(stack)
        if stack.ndim > 1:
            return list(map(np.array, stack))
        rows = [np.array(stack[at, ...]) for at in range(len(stack))]
        return [row[()] for row in rows] if node.get("scalar") else rows

    def platform(self) -> dict[str, str]:
        return {"numpy": np.__version__}

    def is_generator(self, kind: type) -> bool:
        return issubclass(kind, np.random.Generator | np.random.RandomState | np.random.BitGenerator)

    def stateful(self, value: Any, objects: StateObjects) -> Stateful | None:
        if isinstance(value, np.random.RandomState):
            get = functools.partial(value.get_state, legacy=False)
            return Stateful("numpy.RandomState", get, value.set_state, mark=lambda: _mark(get()))
        bits = value.bit_generator if isinstance(value, np.random.Generator) else value
        if isinstance(bits, np.random.BitGenerator):
            return _bit_generator_state(bits)
        return None

    def seed(self, generator: Any, seed: int) -> None:
        if isinstance(generator, np.random.RandomState):
            return generator.seed(seed)
        bits = getattr(generator, "bit_generator", generator)
        bits.state = type(bits)(seed).state

    def global_generators(self) -> dict[str, Any]:
        return {"numpy": np.random.mtrand._rand}


def _mark(state: Any) -> Any:
    if isinstance(state, dict):
        return [_mark(value) for value in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state


def _bit_generator_state(bits: Any) -> Stateful:
    def get() -> dict[str, Any]:
        # Without the seed sequence, `spawn` would hand out the same children again after a resume.
        state: dict[str, Any] = bits.state
        if type(bits.seed_seq) is np.random.SeedSequence:
            state["seeds"] = bits.seed_seq.state
        return state

    def set_(state: dict[str, Any]) -> None:
        bits.state = {name: value for name, value in state.items() if name != "seeds"}
        if "seeds" in state and type(bits.seed_seq) is np.random.SeedSequence:
            np.random.SeedSequence.__init__(bits.seed_seq, **state["seeds"])  # its fields cannot be assigned

    return Stateful(f"numpy.{type(bits).__name__}", get, set_, mark=lambda: _mark(bits.state))


ADAPTER = NumpyAdapter()
