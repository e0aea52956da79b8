"""PyTorch's tensors and other values. What concerns training is in the files beside this one."""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any, SupportsFloat

import torch
from numpy.typing import NDArray

from stepkeeper._frameworks._adapter import (
    Adapter,
    Attributes,
    Described,
    Node,
    Stateful,
    StateObjects,
    Stored,
    dense_order,
)
from stepkeeper._frameworks._dtypes import DTYPES
from stepkeeper._frameworks._gpu_copying import GpuCopier
from stepkeeper._frameworks._scalars import NotAScalarError, Number, Pending, plain_number
from stepkeeper._frameworks._shards import Shard, read_region
from stepkeeper.stats import cuda

from . import _dtensors
from ._attached import attached_code
from ._device_random import ON_DEVICES, GpuGenerators, MpsGenerator
from ._distributed import distributed_team, is_of_pipeline, replicas_of
from ._flaws import flaw_of, on_backward_through
from ._from_gpu import Downloader, copy_to_host, on_host
from ._gradient_buckets import flaws_of_buckets, settle_buckets
from ._gradients import ParameterState
from ._indexed import indexed_pass, spy_on_loads
from ._joins import open_join, watch_joins
from ._loaders import drop_loaded_state, finish_lazy_load, loader_generators, shield_workers, unshield_workers
from ._modules import attributes_of, module_state, parts_of
from ._optimizers import optimizer_state
from ._samplers import split_of
from ._schedulers import swa_state
from ._tuner import tuners
from ._views import placement, raw_bytes, view_of_bytes

_NAMES = {getattr(torch, name): name for name in DTYPES if hasattr(torch, name)}
_KNOWN_TO_NUMPY = {dtype for dtype, name in _NAMES.items() if DTYPES[name].carrier.name == name}
_ON_CPU = functools.partial(torch.tensor, device="cpu")
_TRAITS = (
    *map(operator.attrgetter, ("dtype", "shape", "device", "requires_grad")),
    torch.Tensor.stride,
    torch.Tensor.is_conj,
    torch.Tensor.is_neg,
)


def capture_tensor(tensor: Any) -> SupportsFloat:
    if tensor.numel() != 1:
        raise NotAScalarError(f"one of shape {tuple(tensor.shape)}")
    if tensor.is_cpu:
        return plain_number(tensor.item())
    if tensor.is_meta or tensor.is_complex():
        raise NotAScalarError(f"{tensor.dtype} on {tensor.device}")
    if tensor.is_cuda and cuda.running():
        return _PendingOnGpu(tensor)
    return Pending(tensor.detach().clone())


class _PendingOnGpu(Pending):
    """Read on a stream of its own, which waits for this value alone and is no part of a graph capture."""

    __slots__ = ("_ready",)

    def __init__(self, tensor: Any) -> None:
        if cuda.is_capturing():
            raise RuntimeError("a tensor has no value while a CUDA graph is captured; log it after a replay")
        super().__init__(tensor.detach().clone())
        stream = torch.cuda.current_stream(tensor.get_device())
        self._ready = stream.record_event(torch.cuda.Event(blocking=True))

    def read(self) -> Number:
        gpu = self._copy.get_device()
        with cuda.beside_captures(gpu), _reading_stream(gpu):
            self._ready.synchronize()
            return super().read()


def _reading_stream(gpu: int) -> Any:
    return torch.cuda.stream(cuda.private_stream(gpu, "scalars"))


class TorchAdapter(Adapter):
    library = "torch"

    capture_scalar = staticmethod(capture_tensor)
    team = staticmethod(distributed_team)
    prepare_ranks = staticmethod(settle_buckets)
    flaws_of_ranks = staticmethod(flaws_of_buckets)
    attached_code = staticmethod(attached_code)
    flaw_of = staticmethod(flaw_of)
    on_backward_through = staticmethod(on_backward_through)
    keeps_nothing = staticmethod(is_of_pipeline)
    replicas_of = staticmethod(replicas_of)
    watch_joins = staticmethod(watch_joins)
    open_join = staticmethod(open_join)
    tuners = staticmethod(tuners)
    loader_generators = staticmethod(loader_generators)
    guard_loaders = staticmethod(shield_workers)
    release_loaders = staticmethod(unshield_workers)
    finish_lazy_load = staticmethod(finish_lazy_load)
    drop_loaded_state = staticmethod(drop_loaded_state)
    indexed_pass = staticmethod(indexed_pass)
    split_of = staticmethod(split_of)
    spy_on_loads = staticmethod(spy_on_loads)
    address_of = staticmethod(torch.Tensor.data_ptr)
    placement = staticmethod(placement)
    raw_bytes = staticmethod(raw_bytes)
    view_of_bytes = staticmethod(view_of_bytes)
    stack = staticmethod(torch.stack)
    hidden_state = ParameterState

    def is_array(self, kind: type) -> bool:
        return issubclass(kind, torch.Tensor)

    def describe(self, array: Any) -> Described:
        details: Node = {}
        shard = None
        if type(array) is not torch.Tensor:
            if isinstance(array, torch.nn.Parameter):
                details["parameter"] = True
            array, shard = _plain(array, details)
        if not _is_dense(array):
            raise TypeError("it is a sparse, quantized or nested tensor; store its dense parts")
        if not array.is_cpu:
            details["device"] = _device_name(array.device)
        if array.requires_grad:
            details["requires_grad"] = True
            array = array.detach()
        shape = tuple(array.shape)
        strides = None if array.is_contiguous() else array.stride()
        if strides and (order := dense_order(shape, strides)):
            details["order"] = order
        try:
            address = array.data_ptr()
        except RuntimeError:
            raise TypeError("it has no memory of its own, as one from inside torch.func has none") from None
        lazy_signs = array.is_conj(), array.is_neg()
        identity = (address or object(), array.dtype, shape, strides, lazy_signs)
        if any(lazy_signs):
            # torch would flip the signs on the host, without waiting for a copy from a GPU to arrive.
            array = _with_room(array, lambda each: each.resolve_conj().resolve_neg())
        dtype = _NAMES.get(array.dtype)
        if dtype is None:
            details["dtype"] = str(array.dtype).removeprefix("torch.")
            array = _with_room(array, torch.Tensor.contiguous).unsqueeze(-1).view(torch.uint8)
            dtype, shape = "uint8", tuple(array.shape)
            shard = shard and _with_bytes(shard, shape[-1])
        return Described(dtype, shape, array, identity, details, shard)

    def target(self, memory: NDArray[Any], dtype: str) -> Any:
        # The target is made outside inference mode, or a later save outside it could not write to it.
        with torch.inference_mode(False):
            return _tensor(memory, dtype)

    def copy(self, sources: list[Any], targets: list[Any]) -> None:
        copy_to_host(targets, sources)

    def gpu_copier(self) -> type[GpuCopier] | None:
        return Downloader if cuda.running() else None

    def view(self, target: Any, like: Any) -> Any:
        return target.detach()

    def detached_copy(self, array: Any) -> Any:
        return array.detach().clone() if array.grad_fn else None  # deepcopy refuses a part of a graph

    def reduced(self, array: Any) -> tuple[Any, ...] | None:
        # torch pickles each tensor as a file of `torch.save`.
        if self.form_of(array) is None or not (array.is_cpu and array.is_contiguous()) or vars(array):
            return None
        # A tensor that numpy has seen can never be resized.
        return (_ON_CPU, (array.clone().numpy(),)) if array.dtype in _KNOWN_TO_NUMPY else None

    def is_on_host(self, source: Any) -> bool:
        return bool(source.is_cpu)

    def count_of_writes(self, array: Any) -> int:
        return int(array._version)

    def build(self, stored: Stored, node: Node, like: Any, place: bool) -> Any:
        # A dtype that safetensors lacks is stored with one more axis, for its bytes.
        whole, byte_axis = (stored.shape[:-1], stored.shape[-1:]) if "dtype" in node else (stored.shape, ())
        layout = _dtensors.layout_to_restore(whole, node, like, stored.meshes)
        if layout:
            shard, shape = layout.own_part()
            offsets = (*shard.offsets, *(0 for _ in byte_axis))
            memory = read_region(stored.shards(), stored.dtype, stored.shape, offsets, (*shape, *byte_axis))
        else:
            memory = stored.whole()
        tensor = _tensor(memory, stored.dtype)
        if byte_axis:
            dtype = _named_dtype(node["dtype"])
            # numpy gives an empty array strides that torch cannot view.
            tensor = (
                tensor.view(dtype).squeeze(-1) if memory.size else torch.empty(memory.shape[:-1], dtype=dtype)
            )
        if (order := node.get("order")) and len(order) == tensor.ndim:
            tensor = tensor.permute(order).contiguous().permute([order.index(n) for n in sorted(order)])
        if place:
            tensor = tensor.to(_available(node.get("device", "cpu")) if like is None else like.device)
        if layout:
            tensor = layout.holding(tensor)
        if node.get("parameter"):
            return torch.nn.Parameter(tensor, requires_grad=node.get("requires_grad", False))
        return tensor.requires_grad_() if node.get("requires_grad") else tensor

    def is_writable(self, array: Any) -> bool:
        expanded = not array.is_contiguous() and 0 in array.stride()
        return not (expanded or array.is_inference() or array.grad_fn)

    def write(self, array: Any, value: Any) -> None:
        with torch.no_grad():
            if not _dtensors.is_sharded(array):
                array.copy_(value)
            elif value._local_tensor.numel():
                array._local_tensor.copy_(value._local_tensor)

    def form_of(self, array: Any) -> Hashable | None:
        is_special = type(array) is not torch.Tensor or array.requires_grad or not _is_dense(array)
        if is_special or array.dtype not in _NAMES or array.is_conj() or array.is_neg():
            return None
        return array.dtype, array.shape, array.stride(), array.device

    def forms_of(self, arrays: list[Any]) -> list[Any] | None:
        # One trait at a time, since a call of `form_of` for each tensor takes twice as long.
        if self.form_of(arrays[0]) is None:
            return None
        try:
            return [list(map(trait, arrays)) for trait in _TRAITS]
        except RuntimeError:  # a sparse or a nested one
            return None

    def unstack(self, stack: Any, node: Node) -> list[Any]:
        return list(torch.unbind_copy(stack)) if "order" not in node else [row.clone() for row in stack]

    def is_generator(self, kind: type) -> bool:
        return issubclass(kind, torch.Generator)

    def stateful(self, value: Any, objects: StateObjects) -> Stateful | None:
        if self.is_generator(type(value)):
            kind = f"torch.Generator({value.device.type})"
            return Stateful(kind, value.get_state, value.set_state, mark=lambda: _bytes(value.get_state()))
        if isinstance(value, GpuGenerators | MpsGenerator):
            kind = value.kind
            return Stateful(kind, value.get_state, value.set_state, mark=lambda: _bytes(value.get_state()))
        if isinstance(value, torch.nn.Module):
            return module_state(value)
        if isinstance(value, torch.optim.Optimizer):
            return optimizer_state(value, objects)
        if isinstance(value, torch.optim.swa_utils.SWALR):
            return swa_state(value)
        return None

    def parts_of(self, value: Any) -> list[Any] | None:
        return parts_of(value) if isinstance(value, torch.nn.Module) else None

    def platform(self) -> dict[str, str]:
        if (gpu := cuda.training_gpu()) is not None:
            hardware = {"the GPU": torch.cuda.get_device_name(gpu)}
        else:
            hardware = {
                "the CPU's instructions": torch.backends.cpu.get_cpu_capability(),
                "torch's threads": str(torch.get_num_threads()),
            }
        for generators in ON_DEVICES.values():
            if isinstance(generators, GpuGenerators) and (numbers := generators.used_numbers()):
                hardware["the GPUs in use"] = str(numbers)
        return {"torch": str(torch.__version__), **hardware}

    def attributes_of(self, value: Any) -> Iterable[tuple[str, Attributes]]:
        return attributes_of(value) if isinstance(value, torch.nn.Module) else ()

    def global_generators(self) -> dict[str, Any]:
        return {"torch": torch.default_generator, **ON_DEVICES}

    def seed(self, generator: Any, seed: int) -> None:
        generator.manual_seed(seed)

    def split(self, value: Any) -> tuple[str, dict[str, Any]] | None:
        if isinstance(value, torch.dtype):
            return "dtype", {"name": str(value).removeprefix("torch.")}
        if isinstance(value, torch.device):
            return "device", {"name": str(value)}
        if isinstance(value, torch.Size):
            return "Size", {"sizes": list(value)}
        return None

    def join(self, kind: str, parts: dict[str, Any], like: Any) -> Any:
        if not all(type(part) in (str, list) for part in parts.values()):  # a vast range, say
            raise LookupError(f"the checkpoint's torch.{kind} is malformed")
        return {"dtype": _named_dtype, "device": torch.device, "Size": torch.Size}[kind](*parts.values())


def _is_dense(tensor: Any) -> bool:
    return tensor.layout is torch.strided and not tensor.is_quantized and not tensor.is_nested


def _plain(array: Any, details: Node) -> tuple[Any, Any]:
    """The ordinary tensor that holds the data of a subclass's instance, and its place if it is a shard."""
    if _dtensors.is_sharded(array):
        if array.requires_grad:
            details["requires_grad"] = True
        return _dtensors.local_part(array, details)
    if torch.nn.parameter.is_lazy(array):
        advice = "run one batch through the model first"
        raise TypeError(f"it belongs to a lazy module and has no shape yet; {advice}")
    if type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"it is a {type(array).__name__}, a tensor subclass that keeps its data its own way")
    return array, None


def _with_room(tensor: Any, copy: Callable[[Any], Any]) -> Any:
    """`copy(tensor)`, on the host if its GPU is full."""
    try:
        return copy(tensor)
    except torch.OutOfMemoryError:
        return copy(on_host(tensor))


def _with_bytes(shard: Shard, size: int) -> Shard:
    is_outside_mesh = len(shard.offsets) < len(shard.whole)
    return shard._replace(whole=(*shard.whole, size), offsets=() if is_outside_mesh else (*shard.offsets, 0))


def _bytes(state: Any) -> Any:
    return state.numpy().tobytes()


def _tensor(memory: NDArray[Any], dtype: str) -> Any:
    tensor = torch.from_numpy(memory)
    return tensor if _NAMES[tensor.dtype] == dtype else tensor.view(_named_dtype(dtype))


@functools.cache
def _named_dtype(name: str) -> Any:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise LookupError(f"this version of torch has no dtype {name!r}")
    return dtype


def _device_name(device: Any) -> str:
    kind = device.type
    if kind == "meta":
        raise TypeError("it is on the meta device and has no data")
    # "cuda" for the current one, so that each rank gets it back on its own.
    return "cuda" if kind == "cuda" and device.index == torch._C._cuda_getDevice() else str(device)


def _available(name: str) -> Any:
    """The named device, or the CPU on a machine that lacks it."""
    device = torch.device(name)
    backend = getattr(torch, device.type, None)
    return device if backend and (device.index or 0) < backend.device_count() else "cpu"


ADAPTER = TorchAdapter()
