"""Reading and writing `StepStats` files."""

import io
import json
import os
import re
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from stepkeeper._base import printable, write_atomically

from ._trace import to_trace
from .schema_pb2 import NodeExecStats, StepStats, StepStatsHolder

# Protobuf's own limit on a message.
MAX_FILE_BYTES = 2**31 - 1

# Protobuf writes nothing at all for an empty message, which could not be told from a cut-off file.
_NO_RECORDS_BINARY = b"\x78\x00"  # a zero in field 15, which the schema does not use
_NO_RECORDS_TEXT = "# No records.\n"

_TEXT_START = re.compile(r"\s*(#|(dev_stats|step_stats|cost_graph|partition_graphs|function_graphs)\b)")


def load(path: str | os.PathLike[str]) -> StepStats:
    """Read a `StepStats` or TensorFlow's `RunMetadata`, in binary or text form, whatever its suffix.

    Args:
        path: the file. One that is not a whole message of either kind is a ValueError.
    """
    status = os.stat(path)
    try:
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("it is a folder, a pipe or a device")
        if status.st_size > MAX_FILE_BYTES:
            raise ValueError("it is larger than 2 GiB, the limit of a protobuf message")
        return _parse(Path(path).read_bytes())
    except (DecodeError, text_format.Error, ValueError, RecursionError) as error:
        cause = printable(str(error)[:300])
        name = os.fspath(path)
        raise ValueError(f"{name!r} is not a whole StepStats or RunMetadata file: {cause}") from None


def save(step_stats: StepStats, path: str | os.PathLike[str]) -> None:
    """Write a `StepStats` to a file, which is whole or absent even after a crash.

    Args:
        step_stats: the message, as from `collector.step_stats()`.
        path: its suffix names the format: `.binpb`, `.pbtxt`, or `.json` for a trace.
    """
    if getattr(getattr(step_stats, "DESCRIPTOR", None), "name", None) != "StepStats":
        raise TypeError(f"save takes a StepStats, such as collector.step_stats(); got {type(step_stats)}")
    match Path(path).suffix.lower():
        case ".binpb":
            data = step_stats.SerializeToString(deterministic=True) or _NO_RECORDS_BINARY
        case ".pbtxt":
            data = (text_format.MessageToString(step_stats, as_utf8=True) or _NO_RECORDS_TEXT).encode()
        case ".json":
            data = to_trace(step_stats)
        case _:
            raise ValueError(f"the suffix must be .binpb, .pbtxt or .json; got {os.fspath(path)!r}")
    write_atomically(path, data)


def _parse(data: bytes) -> StepStats:
    if not data:
        raise ValueError("it is empty")
    if data == _NO_RECORDS_BINARY:
        return StepStats()
    try:
        return _from_binary(data)
    except DecodeError, ValueError:
        # Editors on Windows add a byte order mark, or save UTF-16.
        encoding = json.detect_encoding(data)
        if not _TEXT_START.match(data[:65536].decode(encoding, "replace")):
            raise
    return _from_text(io.TextIOWrapper(io.BytesIO(data), encoding).read())


def _from_text(text: str) -> StepStats:
    if re.search(r"^[ \t]*step_stats\b", text, re.MULTILINE):
        step_stats = text_format.Parse(text, StepStatsHolder(), allow_unknown_field=True).step_stats
    else:
        step_stats = text_format.Parse(text, StepStats())
    if not step_stats.dev_stats and text.strip() != _NO_RECORDS_TEXT.strip():
        raise ValueError("it holds no dev_stats")
    return step_stats


def _from_binary(data: bytes) -> StepStats:
    # Either message parses as the other without an error, so each reading has to prove itself.
    with suppress(DecodeError):
        if _is_plausible(step_stats := StepStatsHolder.FromString(data).step_stats):
            return step_stats
    if _is_plausible(step_stats := StepStats.FromString(data)):
        return step_stats
    raise ValueError("it holds another kind of message, or a RunMetadata recorded without tracing")


def _is_plausible(step_stats: StepStats) -> bool:
    devices = step_stats.dev_stats
    if not any(device.device or device.node_stats for device in devices):
        return False
    # A nested message that was taken for a name starts with its tag, which reads as a newline.
    if any(map(UnknownFieldSet, (step_stats, *devices))) or any(each.device[:1] == "\n" for each in devices):
        return False
    # A later TensorFlow may add fields to a record, but a known number never changes its type.
    firsts: list[Any] = [UnknownFieldSet(node) for device in devices for node in device.node_stats[:1]]
    unknown = {field.field_number for fields in firsts for field in fields}
    return unknown.isdisjoint(NodeExecStats.DESCRIPTOR.fields_by_number)
