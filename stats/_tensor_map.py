"""A map from names to `TensorInfo`: a checkpoint's signature."""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping

from .schema_pb2 import TensorInfo


class StringTensorInfoMap(MutableMapping[str, TensorInfo]):
    """A mutable mapping that also has the C++ and Java names of its operations.

    As in a protobuf map, values are copied in, and a value that was looked up can be changed in place.

    Args:
        items: what it starts with, as a mapping or as pairs of a name and its `TensorInfo`.
    """

    def __init__(self, items: Mapping[str, TensorInfo] | Iterable[tuple[str, TensorInfo]] = ()) -> None:
        self._items: dict[str, TensorInfo] = {}
        self.update(items)

    def __getitem__(self, name: str) -> TensorInfo:
        return self._items[name]

    def __setitem__(self, name: str, info: TensorInfo) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a name must be a str; got {name!r}")
        if not isinstance(info, TensorInfo):
            why = f"the value for {name!r} must be a stepkeeper TensorInfo; got {type(info)}"
            advice = "Convert TensorFlow's with TensorInfo.FromString(info.SerializeToString())"
            raise TypeError(f"{why}. {advice}")
        copy = TensorInfo()
        copy.CopyFrom(info)
        self._items[name] = copy

    def __delitem__(self, name: str) -> None:
        del self._items[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return f"StringTensorInfoMap({self._items!r})"

    def put(self, name: str, info: TensorInfo) -> StringTensorInfoMap:
        """Set `name` to a copy of `info`, and return this map so that calls chain."""
        self[name] = info
        return self

    def erase(self, name: str) -> int:
        """Remove `name`, and return how many entries that removed: 0 or 1."""
        return int(self._items.pop(name, None) is not None)

    def size(self) -> int:
        """How many entries it has."""
        return len(self)

    def empty(self) -> bool:
        """Whether it has no entries. This removes none."""
        return not self
