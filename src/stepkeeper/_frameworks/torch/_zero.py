"""ZeroRedundancyOptimizer: each rank saves the moments that it has, with no collective.

Its own `state_dict` needs them all gathered on one rank. Its `optim` is the optimizer of this rank's share.
"""

import sys
from collections.abc import Mapping
from typing import Any

import torch

from stepkeeper._frameworks._adapter import Spread


def is_zero(optimizer: Any) -> bool:
    return isinstance(
        optimizer, getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ())
    )


def own_state(optimizer: Any, names: Mapping[Any, str]) -> dict[str, Any]:
    """A `state_dict` with all the groups, and with this rank's moments."""
    if optimizer._overlap_with_ddp:
        raise TypeError(
            "a ZeroRedundancyOptimizer with overlap_with_ddp=True cannot be saved: it updates nothing in a "
            "process's first steps, and has no state to restore until then. Pass overlap_with_ddp=False"
        )
    keys, local = _keys(optimizer, names), optimizer.optim.state
    moments = Spread({key: local[parameter] for parameter, key in keys.items() if local.get(parameter)})
    moments.ranks = _ranks(optimizer)
    if optimizer.world_size > 1:
        moments.gathered = lambda: optimizer.state_dict()["state"]
    return {**torch.optim.Optimizer.state_dict(optimizer), "state": moments}


def template(optimizer: Any, guides: Mapping[Any, Any], names: Mapping[Any, str]) -> Spread:
    own = {parameter for group in optimizer.optim.param_groups for parameter in group["params"]}
    # An index is no sure sign of whose it is, since the program may have reordered its layers.
    others = {names[each] for each in _keys(optimizer, names) if each not in own and each in names}
    wanted = Spread({key: each for key, each in guides.items() if key not in others})
    wanted.others = others
    return wanted


def load(optimizer: Any, moments: Mapping[Any, Any], groups: list[Any], indices: Mapping[Any, Any]) -> None:
    """`indices` has the key in `moments` of each live parameter."""
    local = optimizer.optim
    del local.param_groups[len(groups) :]
    own_groups = [
        {**saved, "params": [indices[each] for each in live["params"]]}
        for saved, live in zip(groups, local.param_groups, strict=True)
    ]
    own = {index: moments[index] for group in own_groups for index in group["params"] if index in moments}
    local.load_state_dict({"state": own, "param_groups": own_groups})
    torch.optim.Optimizer.load_state_dict(optimizer, {"state": {}, "param_groups": groups})


def _keys(optimizer: Any, names: Mapping[Any, str]) -> dict[Any, Any]:
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    return {each: names.get(each, index) for index, each in enumerate(parameters)}


def _ranks(optimizer: Any) -> list[int] | None:
    if optimizer.world_size == torch.distributed.get_world_size():
        return None
    return sorted(torch.distributed.get_process_group_ranks(optimizer.process_group))
