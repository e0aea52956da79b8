"""The default generators of torch's accelerators. Those of one kind of device count as one."""

from typing import Any, NamedTuple

import torch

# The state of a GPU's generator is 8 bytes of seed, and then an offset that is 0 until something is drawn.
_OFFSET = slice(8, 16)


class _Move(NamedTuple):
    """A restored row that went to a GPU of another number."""

    row: Any
    sources: list[int]
    target: int


class GpuGenerators:
    """Of CUDA or XPU. It has a state even before the program initialises them.

    The state has a row per GPU. With no rows it means that nothing has been drawn since they began.
    Rows are restored by number, except that a program on one GPU takes its stream along to another.
    """

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self.kind = f"{backend.__name__}.default_generators"
        self._unborn = torch.empty((0, 0), dtype=torch.uint8)
        self._waiting = self._unborn  # to be set when the backend begins
        self._first_seeds: list[int] = []
        self._move: _Move | None = None

    def get_state(self) -> Any:
        if not self._backend.is_initialized():
            return self._waiting
        state = torch.stack([generator.get_state() for generator in self._generators()])
        if self._move:
            self._clear_sources(state, self._move)
        return state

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

    def used_numbers(self) -> list[int]:
        if not self._backend.is_initialized():
            return []
        return list(filter(self._is_used, range(len(self._backend.default_generators))))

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
        if move := self._find_move(state):
            self._move = move
            self._generators()[move.target].set_state(move.row)

    def _find_move(self, state: Any) -> _Move | None:
        """If `state` has one stream that was drawn from, and the program's one GPU is not where it was."""
        drawn = [index for index, row in enumerate(state.tolist()) if any(row[_OFFSET])]
        if all(map(self._is_used, drawn)):
            return None
        row = state[drawn[0]].clone()
        # Equal rows count as one stream: a state that is taken right after a move has it twice.
        if not all(torch.equal(row, state[index]) for index in drawn):
            return None
        targets = list(range(len(self._generators())))
        if len(targets) > 1:  # a machine's only GPU needs no sign of use, which may come after the restore
            targets = list(filter(self._is_used, targets))
        if len(targets) != 1 or targets == drawn:
            return None
        return _Move(row, [index for index in drawn if index not in targets], targets[0])

    def _clear_sources(self, state: Any, move: _Move) -> None:
        """Mark the GPUs that the stream has left as not drawn from, so that it can move again.

        They keep the row until the target draws, since the program may only be late in using them.
        """
        if torch.equal(state[move.target], move.row):
            return
        for index in move.sources:
            if index < len(state) and torch.equal(state[index], move.row) and not self._is_used(index):
                state[index, _OFFSET] = 0

    def _is_used(self, index: int) -> bool:
        """Asking gives no GPU a context, and is safe while the backend begins."""
        if index >= len(self._generators()):
            return False
        if self._backend is torch.cuda:
            return bool(torch._C._cuda_hasPrimaryContext(index))
        return bool(self._backend.memory_reserved(index))  # XPUs share one context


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
