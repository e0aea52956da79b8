"""Python's own random generators."""

import random
from typing import Any

import numpy as np

from ._adapter import Adapter, Stateful


class RandomAdapter(Adapter):
    library = "random"

    def is_generator(self, kind: type) -> bool:
        return issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom)

    def stateful(self, value: Any) -> Stateful | None:
        if not self.is_generator(type(value)):
            return None

        def get() -> tuple[Any, ...]:
            version, words, gauss = value.getstate()
            return version, np.array(words, np.uint32), gauss

        return Stateful("random.Random", get, lambda s: value.setstate((s[0], tuple(s[1].tolist()), s[2])))

    def global_generators(self) -> dict[str, Any]:
        return {"random": random.random.__self__}  # type: ignore[attr-defined]


ADAPTER = RandomAdapter()
