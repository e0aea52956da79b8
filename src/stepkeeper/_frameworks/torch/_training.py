"""What a torch program holds outside any `state_dict`, and that a bit-exact resume depends on."""

import contextlib
import gc
import logging
import operator
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from stepkeeper._base._log import log


def loader_generators() -> dict[str, Any]:
    """The `generator` of each DataLoader that exists, by a name that a restart will give it too.

    A run is never shown a validation loader, or one inside `enumerate`, though it may draw from the very
    generator that shuffles the training data.
    """
    found = _generators_by_name()
    if any(len(generators) > 1 for generators in found.values()):
        gc.collect()  # perhaps only leftovers of an earlier run in this process
        found = _generators_by_name()
    return {name: generators[0] for name, generators in found.items() if len(generators) == 1}


def _generators_by_name() -> dict[str, list[Any]]:
    users: dict[int, tuple[Any, set[str]]] = {}
    for loader in _instances("torch.utils.data", "DataLoader"):
        if (generator := vars(loader).get("generator")) is not None:
            size = operator.length_hint(loader.dataset)
            label = f"{type(loader.dataset).__name__}({size}, {loader.batch_size})"
            users.setdefault(id(generator), (generator, set()))[1].add(label)
    found = defaultdict(list)
    for generator, labels in users.values():
        found[" ".join(sorted(labels))].append(generator)
    return found


def settle_buckets(state: Any) -> None:
    """Fix now the buckets in which each DDP model in `state` sums its gradients. All ranks must call it.

    DDP arranges them anew after a process's first backward pass. So the first step after a resume would
    add in another order than the same step of an unbroken run, which on three ranks changes the bits.
    """
    torch: Any = sys.modules.get("torch")
    for value in state.values() if torch else ():
        for module in value.modules() if isinstance(value, torch.nn.Module) else ():
            if isinstance(module, torch.nn.parallel.DistributedDataParallel) and _will_rearrange(module):
                _rehearse_backward(module, torch)


def _will_rearrange(model: Any) -> bool:
    if model.find_unused_parameters or model.static_graph or model._use_python_reducer:
        return False
    sparse = any(getattr(part, "sparse", False) is True for part in model.modules())
    if model.process_group.size() < 3 or model._has_rebuilt_buckets or sparse:
        return False
    model._has_rebuilt_buckets = model.reducer._rebuild_buckets()  # true after a warm-up step of the user's
    # A hook, such as an optimizer that steps in backward, must not see our rehearsal.
    hooked = (
        each._backward_hooks or each._post_accumulate_grad_hooks or hasattr(each, "_in_backward_optimizers")
        for each in model.parameters()
    )
    return not model._has_rebuilt_buckets and not any(hooked)


def _rehearse_backward(model: Any, torch: Any) -> None:
    """Autograd reaches the parameters last to first, as a real backward pass roughly does."""
    parameters = [each for each in model.parameters() if each.requires_grad]
    gradients = [each.grad for each in parameters]
    for each in parameters:
        each.grad = None
    with torch.enable_grad():
        model.reducer.prepare_for_forward()
        model.reducer.prepare_for_backward([])
        torch.stack([(each * 0).sum().real.float().cpu() for each in parameters]).sum().backward()
    model._has_rebuilt_buckets = model.reducer._rebuild_buckets()
    for each, gradient in zip(parameters, gradients, strict=True):
        each.grad = gradient


@contextlib.contextmanager
def reporting_overridden_settings(state: Any) -> Iterator[None]:
    """Around a restore: say so if it undoes an edit to an optimizer's settings, such as a lower rate."""
    kind = getattr(sys.modules.get("torch.optim"), "Optimizer", ())
    optimizers = {name: value for name, value in state.items() if isinstance(value, kind)}
    written = {name: _settings(optimizer) for name, optimizer in optimizers.items()}
    yield
    for name, optimizer in optimizers.items():
        changes = {
            f"{setting} is {saved!r}, not {written[name][group, setting]!r}": None
            for (group, setting), saved in _settings(optimizer).items()
            if written[name].get((group, setting), saved) != saved
        }
        if changes:
            advice = "To change a setting, do so inside the `with` block"
            log(logging.WARNING, f"{name!r} goes on as it was saved: {'; '.join(changes)}. {advice}")


def _settings(optimizer: Any) -> dict[tuple[int, str], Any]:
    """The plain settings of each group, less those that a scheduler moves."""
    return {
        (index, setting): value
        for index, group in enumerate(optimizer.param_groups)
        for setting, value in group.items()
        if isinstance(value, int | float | tuple)
        and not (setting == "lr" and "initial_lr" in group)
        and not (setting in ("momentum", "betas") and "base_momentum" in group)
    }


def _instances(module: str, name: str) -> list[Any]:
    kinds = [getattr(sys.modules[module], name)] if module in sys.modules else []
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds] if kinds else []
