"""`ddp.join()` and `Join`, taken a step at a time.

A rank that leaves such a block mirrors the others' collectives until all have left it, and can do nothing
else meanwhile. So its hooks are run from here instead, and the rank comes back after each of their steps.
"""

import functools
import gc
from collections.abc import Callable
from typing import Any

import torch

from stepkeeper._frameworks._joining import JoinListener


class SteppedJoin:
    """A `Join` of stepkeeper's, around one of torch's."""

    def __init__(self, join: Any) -> None:
        self._join = join
        self.ends_with_shortest = bool(join._throw_on_early_termination)

    def greatest(self, numbers: list[int]) -> list[int]:
        dist, tensor = torch.distributed, torch.tensor(numbers, dtype=torch.int64, device=self._join._device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._join._process_group)
        return list(tensor.tolist())

    def finish_step(self, numbers: list[int]) -> list[int]:
        is_behind = False
        while self._join._get_num_nonjoined_procs():
            is_behind = True
            for hook in self._join._join_hooks:
                hook.main_hook()
        any_is_behind, *greatest = self.greatest([is_behind, *numbers])
        if any_is_behind:
            self._hand_model_round(is_behind)
        return greatest

    def _hand_model_round(self, is_behind: bool) -> None:
        """torch does so only at the block's end. A job or a checkpoint needs it sooner."""
        # A rank that trains on keeps its own, which differs if its optimizer has sat steps out before.
        keeps_own = not is_behind and torch.distributed.get_world_size(self._join._process_group) > 2
        models = [each for each in self._join._joinables if keeps_own and isinstance(each, torch.nn.Module)]
        own = [
            (each.data, each.data.clone())
            for model in models
            for each in (*model.parameters(), *model.buffers())
        ]
        for hook in self._join._join_hooks:
            hook.post_hook(is_last_joiner=not is_behind)
        for tensor, value in own:
            tensor.copy_(value)


def open_join() -> SteppedJoin | None:
    kind = _join_class()
    found = [each for each in gc.get_referrers(kind) if type(each) is kind and each._enable] if kind else []
    return SteppedJoin(found[0]) if len(found) == 1 else None


def watch_joins(listener: JoinListener) -> Callable[[], None] | None:
    if (kind := _join_class()) is None:
        return None
    plain_enter, plain_exit = kind.__enter__, kind.__exit__

    @functools.wraps(plain_enter)
    def enter(join: Any) -> Any:
        listener.note_join(SteppedJoin(join) if join._enable else None)
        return plain_enter(join)

    @functools.wraps(plain_exit)
    def leave(join: Any, error_kind: Any, *error: Any) -> Any:
        listener.leave_join(has_failed=error_kind is not None)
        return plain_exit(join, error_kind, *error)

    def undo() -> None:
        kind.__enter__, kind.__exit__ = plain_enter, plain_exit

    kind.__enter__, kind.__exit__ = enter, leave
    return undo


def _join_class() -> Any:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    from torch.distributed.algorithms.join import Join

    return Join
