"""Hugging Face's `datasets`: the `state_dict` of a shuffled stream leaves out what is in its buffer."""

from typing import Any

from datasets import iterable_dataset

from ._adapter import Adapter


class DatasetsAdapter(Adapter):
    library = "datasets"

    def has_lossy_state(self, loader: Any) -> bool:
        return isinstance(loader, iterable_dataset.IterableDataset) and _has_buffer(loader)

    def drop_loaded_state(self, loader: Any, is_first_pass: bool) -> None:
        if isinstance(loader, iterable_dataset.IterableDataset):
            loader._starting_state_dict = None  # `load_state_dict` has no way to say "none"


def _has_buffer(stage: Any) -> bool:
    if isinstance(stage, iterable_dataset.BufferShuffledExamplesIterable):
        return True
    values = vars(stage).values()
    sources = [each for value in values for each in (value if type(value) is list else [value])]
    return any(_has_buffer(each) for each in sources if type(each).__name__.endswith("ExamplesIterable"))


ADAPTER = DatasetsAdapter()
