"""The default generators of torch's accelerators. Those of one kind of device count as one."""

from typing import Any

import torch


class GpuGenerators:
    """Of CUDA or XPU. It has a state even before the program initialises them.

    The state has a row per GPU. With no rows it means that nothing has been drawn since they began.
    """

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self.kind = f"{backend.__name__}.default_generators"
        self._unborn = torch.empty((0, 0), dtype=torch.uint8)
        self._waiting = self._unborn  # to be set when the backend begins
        self._first_seeds: list[int] = []

    def get_state(self) -> Any:
        if not self._backend.is_initialized():
            return self._waiting
        return torch.stack([generator.get_state() for generator in self._generators()])

    def set_state(self, state: Any) -> None:
        if self._backend.is_initialized():
            self._apply(state)
        elif state is not self._waiting and (len(state) or len(self._waiting)):
            self._waiting = state
            # torch puts off `manual_seed` until after its other deferred calls, so this must pass for one.
            self._backend._lazy_call(lambda: self._apply(state), seed=True)

    def manual_seed(self, seed: int) -> None:
        for index, generator in enumerate(self._generators()):
            generator.manual_seed(seed + index)

    def _generators(self) -> Any:
        generators = self._backend.default_generators
        self._first_seeds = self._first_seeds or [generator.initial_seed() for generator in generators]
        return generators

    def _apply(self, state: Any) -> None:
        for index, generator in enumerate(self._generators()):
            if not len(state):
                generator.manual_seed(self._first_seeds[index])
            elif index < len(state):
                generator.set_state(state[index].clone())


class MpsGenerator:
    kind = "torch.mps.default_generator"

    def get_state(self) -> Any:
        return torch.mps.get_rng_state()

    def set_state(self, state: Any) -> None:
        torch.mps.set_rng_state(state)

    def manual_seed(self, seed: int) -> None:
        torch.mps.manual_seed(seed)


def device_generators() -> dict[str, Any]:
    """Those that this build of torch has, by the type of their device."""
    found: dict[str, Any] = {}
    if torch.version.cuda or torch.version.hip:
        found["cuda"] = GpuGenerators(torch.cuda)
    if getattr(torch.version, "xpu", None):
        found["xpu"] = GpuGenerators(torch.xpu)
    if torch.backends.mps.is_available():
        found["mps"] = MpsGenerator()
    return found


ON_DEVICES = device_generators()
