"""torch's default CUDA generators as one, which has a state even before the program initialises CUDA."""

from typing import Any

import torch


class CudaGenerators:
    """The state has a row per GPU. With no rows it means that nothing has been drawn since CUDA began."""

    def __init__(self) -> None:
        self._unborn = torch.empty((0, 0), dtype=torch.uint8)
        self._waiting = self._unborn  # to be set when CUDA begins
        self._first_seeds: list[int] = []

    def get_state(self) -> Any:
        if not torch.cuda.is_initialized():
            return self._waiting
        return torch.stack([generator.get_state() for generator in self._generators()])

    def set_state(self, state: Any) -> None:
        if torch.cuda.is_initialized():
            self._apply(state)
        elif state is not self._waiting and (len(state) or len(self._waiting)):
            self._waiting = state
            # torch puts off `manual_seed` until after its other deferred calls, so this must pass for one.
            torch.cuda._lazy_call(lambda: self._apply(state), seed=True)

    def manual_seed(self, seed: int) -> None:
        for index, generator in enumerate(self._generators()):
            generator.manual_seed(seed + index)

    def _generators(self) -> Any:
        generators = torch.cuda.default_generators
        self._first_seeds = self._first_seeds or [generator.initial_seed() for generator in generators]
        return generators

    def _apply(self, state: Any) -> None:
        for index, generator in enumerate(self._generators()):
            if not len(state):
                generator.manual_seed(self._first_seeds[index])
            elif index < len(state):
                generator.set_state(state[index].clone())
