"""A map from names to `TensorInfo`: a checkpoint's signature."""

from collections import UserDict

from .schema_pb2 import TensorInfo


class StringTensorInfoMap(UserDict[str, TensorInfo]):
    """A mutable mapping that also has the C++ and Java names of its operations.

    As in a protobuf map, values are copied in, and a value that was looked up can be changed in place.
    """

    def __setitem__(self, name: str, info: TensorInfo) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a name must be a str; got {name!r}")
        if not isinstance(info, TensorInfo):
            raise TypeError(
                f"the value for {name!r} must be a stepkeeper TensorInfo; got {type(info)}. "
                "Convert TensorFlow's with TensorInfo.FromString(info.SerializeToString())"
            )
        copy = TensorInfo()
        copy.CopyFrom(info)
        self.data[name] = copy

    def __repr__(self) -> str:
        return f"StringTensorInfoMap({self.data!r})"

    def put(self, name: str, info: TensorInfo) -> "StringTensorInfoMap":
        """Set `name`, and return this map so that calls chain."""
        self[name] = info
        return self

    def erase(self, name: str) -> int:
        """Remove `name`, and return how many entries that removed: 0 or 1."""
        return int(self.data.pop(name, None) is not None)

    def size(self) -> int:
        return len(self)

    def empty(self) -> bool:
        return not self
