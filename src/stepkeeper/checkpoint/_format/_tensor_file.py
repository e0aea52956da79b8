"""The header of a safetensors file, and reading one with its checksums.

The format is a length, a JSON header and the arrays' bytes. It is handled here, not by the safetensors
package, so that bytes go straight between the file and our memory and are hashed on the way.
"""

import contextlib
import functools
import itertools
import json
import mmap
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from stepkeeper._base import CORES, in_parallel
from stepkeeper._frameworks import DTYPES, Bytes, aligned_bytes, nbytes_of

from ._files import CHUNK_BYTES, Buffers, CheckpointFiles, OpenFile, checksum_of, chunks_of, damaged
from ._manifest import File

# transformers wants to find "format". The other key tells our files from a user's.
FILE_METADATA = {"format": "pt", "stepkeeper": "1"}
_REQUESTS_AT_ONCE, _CHUNKS_PER_REQUEST = 8, 4
# A file up to this size is read by one thread into one block, which any of its arrays keeps alive.
_SMALL_FILE = 16 << 20


def header_for(arrays: Sequence[Any], metadata: dict[str, str] = FILE_METADATA) -> bytes:
    table: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for key, dtype, shape, *_ in arrays:
        start, end = end, end + nbytes_of(dtype, shape)
        table[key] = {"dtype": DTYPES[dtype].code, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    return struct.pack("<Q", len(text)) + text


def read_file(files: CheckpointFiles, file: File) -> dict[str, NDArray[Any]]:
    """The arrays of `file`, verified."""
    edges = [0, *itertools.chain.from_iterable(file.spans()), file.size]
    # Between the arrays lie the header, and any arrays that are outdated.
    sizes = [end - start for start, end in itertools.pairwise(edges)]
    with _opened(files, file) as opened:
        memories = _allocate(sizes[1::2])
        gaps = [np.empty(size, np.uint8) if size else b"" for size in sizes[::2]]
        chunks = chunks_of([*itertools.chain.from_iterable(zip(gaps, memories, strict=False)), gaps[-1]])
        _read_chunks(files, file, opened, chunks.__getitem__)
    rows = zip(file.arrays, memories, strict=True)
    return {key: np.ndarray(shape, DTYPES[dtype].carrier, memory) for (key, dtype, shape, *_), memory in rows}


def read_chunks(files: CheckpointFiles, file: File, first: int, into: Bytes) -> None:
    """Fill `into` with whole chunks from the one numbered `first` on, verified."""
    chunks = chunks_of([into])
    with _opened(files, file) as opened:
        _read_chunks(files, file, opened, lambda at: chunks[at - first], range(first, first + len(chunks)))


def check_checksums(files: CheckpointFiles, file: File) -> None:
    """In little memory."""

    def scratch(at: int) -> Buffers:
        return [np.empty(min(CHUNK_BYTES, file.size - at * CHUNK_BYTES), np.uint8).data]

    with _opened(files, file) as opened:
        _read_chunks(files, file, opened, scratch)


def verify_file(files: CheckpointFiles, file: File) -> None:
    """Check every checksum of `file` and, in a folder, that plain safetensors opens it."""
    check_checksums(files, file)
    if files.is_remote:
        return
    try:
        with safetensors.safe_open(f"{files.location}/{file.path}", "numpy") as opened:
            keys = set(opened.keys())
    except (safetensors.SafetensorError, FileNotFoundError) as error:
        raise damaged(files, f"safetensors cannot open {file.path} ({error!s:.200})") from None
    listed = {array[0] for array in file.arrays}
    if not (keys >= listed if file.starts else keys == listed):
        raise damaged(files, f"{file.path} does not hold the arrays that the manifest lists")


def _allocate(sizes: list[int]) -> list[Bytes]:
    """Aligned memory of each size. Faulting it in is most of the cost of a read."""
    *starts, total = itertools.accumulate((size + -size % 64 for size in sizes), initial=0)
    if total <= _SMALL_FILE:
        block = aligned_bytes(total)
        return [block[start : start + size] for start, size in zip(starts, sizes, strict=True)]
    # For a large array numpy would ask for huge pages, and waiting for many can take longer than the read.
    pages = functools.partial(mmap.mmap, -1, flags=mmap.MAP_PRIVATE)
    return [aligned_bytes(n) if n < CHUNK_BYTES else np.frombuffer(pages(n), np.uint8) for n in sizes]


@contextlib.contextmanager
def _opened(files: CheckpointFiles, file: File) -> Iterator[OpenFile]:
    with files.open(file.path) as opened:
        if opened.size != file.size:
            sizes = f"{opened.size:,} bytes, not the {file.size:,} that were written"
            raise damaged(files, f"{file.path} has {sizes}")
        yield opened


def _read_chunks(
    files: CheckpointFiles,
    file: File,
    opened: OpenFile,
    buffers_for: Callable[[int], Buffers],
    wanted: range | None = None,
) -> None:
    """Read and verify each chunk, or those `wanted`. `buffers_for` is given its number."""
    wanted = range(len(file.checksums)) if wanted is None else wanted

    def read(numbers: tuple[int, ...]) -> None:
        chunks = [buffers_for(at) for at in numbers]
        if not opened.read_into(numbers[0] * CHUNK_BYTES, [view for chunk in chunks for view in chunk]):
            raise damaged(files, f"{file.path} is cut short")
        if [checksum_of(chunk) for chunk in chunks] != file.checksums[numbers[0] : numbers[-1] + 1]:
            raise damaged(files, f"{file.path} does not match its checksum")

    count = len(wanted)
    if files.is_remote:
        run, readers = min(-(-count // _REQUESTS_AT_ONCE), _CHUNKS_PER_REQUEST), _REQUESTS_AT_ONCE
    else:
        run, readers = 1, min(1 + file.size // _SMALL_FILE, CORES, 8)
    in_parallel(read, list(itertools.batched(wanted, run, strict=False)), readers)
