"""Every private name of another library that stepkeeper relies on, by what would be lost without it.

An entry is "module:path", or a submodule alone. It is checked once the program has imported its module.
"""

import importlib.util
import inspect
import logging
import sys
from collections import defaultdict
from types import CodeType
from typing import Any

from stepkeeper._base._log import log

CPYTHON = {
    "a clean exit while threads run": (
        "threading:_register_atexit threading:_shutdown multiprocessing.util:Finalize"
    ),
    "surviving a Ctrl-C while a thread starts": "threading:Thread._started",
    "recording after a fork or in a signal handler": "_thread:RLock._at_fork_reinit _thread:RLock._is_owned",
    "telling `break` from an error in a loop": (
        "sys:_getframe opcode:opmap.POP_TOP opcode:opmap.FOR_ITER opcode:opmap.RERAISE "
        "opcode:opmap.POP_EXCEPT opcode:opmap.YIELD_VALUE"
    ),
}
ASYNCIO = {
    "telling a Ctrl-C from a cancellation": "asyncio:Runner._interrupt_count asyncio:Runner._on_sigint"
}
ANYIO = {"ending a cancelled task in order": "anyio._backends._asyncio anyio._backends._asyncio:CancelScope"}
NUMPY = {"resuming numpy's global random stream": "numpy.random:mtrand._rand"}
TORCH = {
    "taking snapshots": "torch:_foreach_copy_ torch:_utils._unflatten_dense_tensors",
    "restoring a module": (
        "torch:nn.Module._load_from_state_dict torch._dynamo:eval_frame.OptimizedModule._orig_mod"
    ),
    "resuming the GPUs' random streams": "torch:cuda._lazy_call",
    "resuming a DataLoader, and its workers' surviving a signal": (
        "torch:utils.data.DataLoader._get_iterator torch:utils.data.DataLoader._iterator "
        "torch:utils.data.dataloader._BaseDataLoaderIter._reset "
        "torch:utils.data.dataloader._MultiProcessingDataLoaderIter._shutdown_workers "
        "torchdata.stateful_dataloader:StatefulDataLoader.next_iter_state "
        "torchdata.stateful_dataloader:StatefulDataLoader._initial_iter_for_state_dict"
    ),
    "running on several ranks": (
        "torch.distributed.distributed_c10d:_get_default_store "
        "torch.distributed.tensor:DTensor.__create_chunk_list__"
    ),
    "resuming DDP bit for bit": (
        "torch:nn.parallel.DistributedDataParallel._use_python_reducer "
        "torch:nn.parallel.DistributedDataParallel._has_rebuilt_buckets "
        "torch.distributed.distributed_c10d:torch.distributed.Reducer._rebuild_buckets "
        "torch:Tensor._backward_hooks torch:Tensor._post_accumulate_grad_hooks "
        "torch.distributed.optim:_apply_optimizer_in_backward._in_backward_optimizers"
    ),
}
# Only a build of torch for CUDA has these.
TORCH_CUDA = {
    "saving and timing work on GPUs": (
        "torch:_C._cuda_getDevice torch:_C._cuda_hasPrimaryContext torch:_C._cuda_getCurrentRawStream "
        "torch:_C._cuda_memoryStats"
    )
}

_unchecked: dict[str, list[tuple[str, str]]] = defaultdict(list)  # by module: each entry, and its purpose
for _purpose, _entries in (CPYTHON | ASYNCIO | ANYIO | NUMPY | TORCH | TORCH_CUDA).items():
    for _entry in _entries.split():
        _module = _entry.partition(":" if ":" in _entry else ".")[0]
        _unchecked[_module].append((_entry, _purpose))


def warn_of_missing_apis() -> None:
    """Warn, once, of each name that a library which the program has imported lacks."""
    for module in filter(sys.modules.get, list(_unchecked)):
        for entry, purpose in _unchecked.pop(module, ()):
            if not is_present(entry) and (purpose not in TORCH_CUDA or sys.modules["torch"].version.cuda):
                lacks = f"this version of {module.partition('.')[0]} lacks {entry.replace(':', '.')}"
                log(logging.WARNING, f"{lacks}, which {purpose} depends on: upgrade stepkeeper")


def is_present(entry: str) -> bool:
    module, _, path = entry.partition(":")
    if not path:
        try:
            return importlib.util.find_spec(module) is not None
        except ImportError:
            return False
    owner: Any = importlib.import_module(module)  # which waits, if another thread is still importing it
    *parents, name = path.split(".")
    for parent in parents:
        owner = getattr(owner, parent, None)
    if isinstance(owner, dict):
        return name in owner
    # An attribute of instances shows only in the code that sets it.
    setter = inspect.unwrap(owner.__init__ if isinstance(owner, type) else owner)  # type: ignore[misc]
    return hasattr(owner, name) or _mentions(getattr(setter, "__code__", None), name)


def _mentions(code: object, name: str) -> bool:
    if not isinstance(code, CodeType):
        return False
    return name in code.co_names or any(_mentions(inner, name) for inner in code.co_consts)
