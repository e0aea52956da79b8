"""Reading and writing `StepStats` files."""

import io
import json
import os
import re
from pathlib import Path

from google.protobuf import text_format
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from stepkeeper.stats._atomic import write_atomically
from stepkeeper.stats._text import printable
from stepkeeper.stats.schema_pb2 import StepStats, StepStatsHolder

# Protobuf's own limit on a message.
MAX_FILE_BYTES = 2**31 - 1

_TEXT_START = re.compile(r"\s*(#|(dev_stats|step_stats|cost_graph|partition_graphs|function_graphs)\b)")


def load(path: str | os.PathLike[str]) -> StepStats:
    """Read a `StepStats` or TensorFlow's `RunMetadata`, in binary or text form, whatever its suffix."""
    try:
        if os.path.getsize(path) > MAX_FILE_BYTES:
            raise ValueError("it is larger than 2 GiB, the limit of a protobuf message")
        data = Path(path).read_bytes()
        # Editors on Windows add a byte order mark, or save UTF-16.
        encoding = json.detect_encoding(data)
        if _TEXT_START.match(data[:4096].decode(encoding, "replace")):
            try:
                return _from_text(io.TextIOWrapper(io.BytesIO(data), encoding).read())
            except (text_format.Error, ValueError):
                # A binary file whose first device takes 35 bytes starts with a newline and "#".
                if not data.startswith(b"\n#"):
                    raise
        return _from_binary(data)
    except (DecodeError, text_format.Error, ValueError, RecursionError) as error:
        cause = printable(str(error)[:300])
        raise ValueError(
            f"{os.fspath(path)!r} is not a whole StepStats or RunMetadata file: {cause}"
        ) from None


def save(step_stats: StepStats, path: str | os.PathLike[str]) -> None:
    """Write `step_stats` in the format that the suffix names: `.binpb` or `.pbtxt`."""
    if getattr(getattr(step_stats, "DESCRIPTOR", None), "name", None) != "StepStats":
        raise TypeError(f"save takes a StepStats, such as collector.step_stats(); got {type(step_stats)}")
    match Path(path).suffix.lower():
        case ".binpb":
            data = step_stats.SerializeToString(deterministic=True)
        case ".pbtxt":
            data = text_format.MessageToString(step_stats, as_utf8=True).encode()
        case _:
            raise ValueError(f"the suffix must be .binpb or .pbtxt; got {os.fspath(path)!r}")
    write_atomically(path, data)


def _from_text(text: str) -> StepStats:
    if re.search(r"^\s*step_stats\b", text, re.MULTILINE):
        return text_format.Parse(text, StepStatsHolder(), allow_unknown_field=True).step_stats
    return text_format.Parse(text, StepStats())


def _from_binary(data: bytes) -> StepStats:
    # Either message parses as the other without an error, so each reading has to prove itself.
    try:
        holder = StepStatsHolder.FromString(data).step_stats
        if holder.dev_stats and _is_plausible(holder):
            return holder
    except DecodeError:
        pass
    step_stats = StepStats.FromString(data)
    if not _is_plausible(step_stats):
        raise ValueError("it holds another kind of message, or a RunMetadata recorded without tracing")
    return step_stats


def _is_plausible(step_stats: StepStats) -> bool:
    return not UnknownFieldSet(step_stats) and all(
        device.device.isprintable()
        and not UnknownFieldSet(device)
        and not any(UnknownFieldSet(node) for node in device.node_stats[:1] if not node.node_name)
        for device in step_stats.dev_stats
    )
