"""TensorFlow's tensors, variables, modules and random streams, and the passes of `tf.data`."""

import functools
import random
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, SupportsFloat

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.ops import stateful_random_ops

from ._adapter import Adapter, Described, HiddenState, Node, Stateful, StateObjects, Stored
from ._numpy import stored_as
from ._registry import adapter
from ._scalars import NotAScalarError, Pending
from ._tensorflow_seeds import SeededDraws, functions_with_seeded_draws

# Inside a `tf.function` each of these counts its draws where nothing can read or set the count.
_RANDOM_OPS = re.compile(
    r"Random(Uniform|StandardNormal|Gamma|Poisson|Shuffle)|(Parameterized)?TruncatedNormal|Multinomial"
)
_USERS_FUNCTION = re.compile(r"__inference_(?!Dataset_|initialize_)(.+)_[0-9]+")


class _PendingTensor(Pending):
    __slots__ = ()

    def read(self) -> Any:
        return adapter("numpy").capture_scalar(np.asarray(self._copy))


class _GlobalGenerator:
    """That of `tf.random.get_global_generator`, which is made at its first use."""

    def get(self) -> Any:
        generator = stateful_random_ops.global_generator
        return None if generator is None else generator.state.numpy()

    def set(self, state: Any) -> None:
        if state is not None:
            tf.random.get_global_generator().state.assign(state)

    def seed(self, seed: int) -> None:
        if stateful_random_ops.global_generator is not None:
            stateful_random_ops.global_generator.reset_from_seed(seed)


_GLOBAL_GENERATOR = _GlobalGenerator()


class TensorFlowAdapter(Adapter):
    library = "tensorflow"
    is_immutable = True  # a variable is not, but neither can a view of our memory stand in for one

    def is_array(self, kind: type) -> bool:
        return issubclass(kind, tf.Variable | tf.Tensor)

    def describe(self, array: Any) -> Described:
        if tf.is_symbolic_tensor(array):
            raise TypeError("it is a symbolic tensor, which has no value")
        if not (array.dtype.is_numeric or array.dtype.is_bool):
            raise TypeError(f"its dtype is {array.dtype.name}")
        # A variable's own shape may have axes of any length.
        shape = array.shape if array.shape.is_fully_defined() else tf.convert_to_tensor(array).shape
        dtype, stored_shape, details = stored_as(np.dtype(array.dtype.as_numpy_dtype), tuple(shape))
        if not isinstance(array, tf.Variable):
            return Described(dtype, stored_shape, array, object(), details)
        return Described(dtype, stored_shape, array, id(array), details | {"trainable": array.trainable})

    def copy(self, sources: list[Any], targets: list[Any]) -> None:
        adapter("numpy").copy([np.asarray(tf.convert_to_tensor(each)) for each in sources], targets)

    def platform(self) -> dict[str, str]:
        return {"tensorflow": tf.__version__}

    def sample(self, source: Any, stride: int) -> Any:
        return tf.reshape(source, [-1])[::stride]

    def is_on_host(self, source: Any) -> bool:
        return "CPU" in source.device

    def capture_scalar(self, array: Any) -> SupportsFloat:
        tensor = tf.convert_to_tensor(array)  # of a variable, its value as it is now
        if tf.is_symbolic_tensor(tensor) or tensor.shape.num_elements() != 1 or tensor.dtype.is_complex:
            raise NotAScalarError(f"{tensor!r:.120}")
        if self.is_on_host(tensor) or tensor.dtype == tf.string:
            return adapter("numpy").capture_scalar(np.asarray(tensor))
        return _PendingTensor(tensor)

    def build(self, stored: Stored, node: Node, like: Any, place: bool) -> Any:
        host = adapter("numpy").build(stored, node, None, False)
        if not place:
            return host  # it will be assigned to a variable
        return tf.Variable(host, trainable=node["trainable"]) if "trainable" in node else tf.constant(host)

    def is_writable(self, array: Any) -> bool:
        return isinstance(array, tf.Variable)

    def write(self, array: Any, value: Any) -> None:
        array.assign(value)

    def stateful(self, value: Any, objects: StateObjects) -> Stateful | None:
        if isinstance(value, _GlobalGenerator):
            return Stateful("tf.random.Generator", value.get, value.set, mark=lambda: _bytes(value.get()))
        if isinstance(value, tf.random.Generator):
            get = value.state.numpy
            return Stateful("tf.random.Generator", get, value.state.assign, mark=lambda: _bytes(get()))
        if isinstance(value, tf.Module) and not hasattr(type(value), "state_dict"):
            return _module_state(value)
        return None

    def parts_of(self, value: Any) -> list[Any] | None:
        return [*value.submodules, *value.variables] if isinstance(value, tf.Module) else None

    def is_generator(self, kind: type) -> bool:
        return issubclass(kind, tf.random.Generator)

    def seed(self, generator: Any, seed: int) -> None:
        if isinstance(generator, tf.random.Generator):
            generator.reset_from_seed(seed)
        else:
            generator.seed(seed)

    def global_generators(self) -> dict[str, Any]:
        # After `tf.random.set_seed`, each eager random op draws its own seed from a generator of Python's.
        op_seeds = getattr(context.context(), "_rng", None)
        eager = {"tensorflow": op_seeds} if isinstance(op_seeds, random.Random) else {}
        return {**eager, "tensorflow.Generator": _GLOBAL_GENERATOR}

    def hidden_state(self, objects: Mapping[str, Any], step: Callable[[], int]) -> HiddenState:
        return SeededDraws(step)

    def flaws(self) -> Iterator[tuple[str, str]]:
        advice = "Draw from a tf.random.Generator that is in the state"
        for function in functions_with_seeded_draws():
            fault = "its random op with a seed= of its own draws from a stream that TensorFlow cannot save"
            yield function, f"{fault}. {advice}"
        for name in context.context().list_function_names():
            if (match := _USERS_FUNCTION.fullmatch(name)) and (op := _random_op_in(name)):
                fault = f"its {op} draws from a stream that TensorFlow cannot save"
                yield match[1], f"{fault}. {advice}"

    def skip_passes(self, loader: Any, count: int) -> None:
        if isinstance(loader, tf.data.Dataset):
            for _ in range(count):
                next(iter(loader), None)


def _module_state(module: Any) -> Stateful:
    def get() -> dict[str, Any]:
        return {f"{at}.{each.name.removesuffix(':0')}": each for at, each in enumerate(module.variables)}

    def set_(state: dict[str, Any]) -> None:
        for variable, value in zip(module.variables, state.values(), strict=True):
            variable.assign(value)

    def objection(state: Any) -> str | None:
        if list(state) == list(get()):
            return None
        advice = "if it makes them at its first call, call it above the block"
        return f"it has {len(get())} variables, and the checkpoint {len(state)}: {advice}"

    return Stateful("tf.Module", get, set_, objection=objection, places_arrays=True, required=get)


@functools.cache
def _random_op_in(function: str) -> str | None:
    nodes = context.context().get_function_def(function).node_def
    return next((node.op for node in nodes if _RANDOM_OPS.match(node.op)), None)


def _bytes(state: Any) -> bytes | None:
    return None if state is None else bytes(state.tobytes())


ADAPTER = TensorFlowAdapter()
