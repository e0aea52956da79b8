"""Python's own random generators."""

import random
import struct
from typing import Any

import numpy as np

from ._adapter import Adapter, Stateful, StateObjects

_WORDS = struct.Struct("625I")  # five times as quick as giving numpy the tuple


class RandomAdapter(Adapter):
    library = "random"

    def is_generator(self, kind: type) -> bool:
        return issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom)

    def stateful(self, value: Any, objects: StateObjects) -> Stateful | None:
        if not self.is_generator(type(value)):
            return None

        def get() -> tuple[Any, ...]:
            version, words, gauss = value.getstate()
            return version, np.frombuffer(bytearray(_WORDS.pack(*words)), np.uint32), gauss

        def set_(state: tuple[Any, ...]) -> None:
            version, words, gauss = state
            value.setstate((version, tuple(words.tolist()), gauss))

        return Stateful("random.Random", get, set_, mark=value.getstate)

    def global_generators(self) -> dict[str, Any]:
        return {"random": random.random.__self__}  # type: ignore[attr-defined]


ADAPTER = RandomAdapter()
