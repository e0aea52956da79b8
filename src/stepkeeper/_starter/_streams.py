"""Whether an import has touched a global random stream that is seeded. A warm start would leave it otherwise.

Some libraries, such as JAX and rich, draw a few numbers when they are imported.
"""

import pickle
import random
import sys
from collections.abc import Container


class GlobalStreams:
    def __init__(self) -> None:
        random.seed()
        random.random()  # this makes a block of numbers, which lasts for hundreds of draws or until a seeding
        self._unseeded_block = random.getstate()[1][:-1]

    def seeded(self) -> set[str]:
        """torch does not tell, so it is left out."""
        names = set()
        if random.getstate()[1][:-1] != self._unseeded_block:
            names.add("random")
        get_bit_generator = getattr(sys.modules.get("numpy.random"), "get_bit_generator", None)
        if get_bit_generator and get_bit_generator().seed_seq is None:
            names.add("numpy")
        return names


def states_of(seeded: Container[str]) -> dict[str, bytes]:
    """Of the `seeded` streams that are loaded, and of torch's."""
    states = {}
    if "random" in seeded:
        states["random"] = random.getstate()
    if "numpy" in seeded and (numpy_random := sys.modules.get("numpy.random")):
        states["numpy"] = numpy_random.get_state()
    if torch_random := sys.modules.get("torch.random"):
        states["torch"] = torch_random.get_rng_state().tolist()
    return {name: pickle.dumps(state) for name, state in states.items()}
