"""An optimizer's settings, such as its rate, which a restore may override."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch

from stepkeeper._base import log


@contextlib.contextmanager
def reporting_overridden_settings(state: Any) -> Iterator[None]:
    """Around a restore: say so if it undoes an edit to an optimizer's settings, such as a lower rate."""
    optimizers = {name: value for name, value in state.items() if isinstance(value, torch.optim.Optimizer)}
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
