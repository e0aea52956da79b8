"""TensorFlow's `tf.data`, whose shuffles are seeded by how many passes there have been."""

from typing import Any

import tensorflow as tf

from ._adapter import Adapter


class TensorFlowAdapter(Adapter):
    library = "tensorflow"

    def skip_passes(self, loader: Any, count: int) -> None:
        if isinstance(loader, tf.data.Dataset):
            for _ in range(count):
                next(iter(loader), None)


ADAPTER = TensorFlowAdapter()
