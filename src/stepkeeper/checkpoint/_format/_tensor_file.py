"""Writing and reading safetensors files, with checksums.

The format is a length, a JSON header and the arrays' bytes. It is handled here, not by the safetensors
package, so that bytes go straight between the file and our memory and are hashed on the way.
"""

import contextlib
import functools
import itertools
import json
import mmap
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import safetensors
import xxhash
from numpy.typing import NDArray

from stepkeeper._base import CORES, in_parallel
from stepkeeper._frameworks import DTYPES, Bytes, aligned_bytes, nbytes_of

from ._files import CHUNK_BYTES, Buffers, CheckpointFiles, damaged
from ._manifest import File, data_bytes

# transformers wants to find "format". The other key tells our files from a user's.
FILE_METADATA = {"format": "pt", "stepkeeper": "1"}
# Writing leaves most cores to training.
_WRITERS = min(max(CORES // 2, 2), 8)
# Chunks written per opening of a file, since closing one flushes it on a network file system.
_RUN = 32
# A file up to this size is read by one thread into one block, which any of its arrays keeps alive.
_SMALL_FILE = 16 << 20


def header_for(arrays: Sequence[Any]) -> bytes:
    table: dict[str, Any] = {"__metadata__": FILE_METADATA}
    end = 0
    for key, dtype, shape, *_ in arrays:
        start, end = end, end + nbytes_of(dtype, shape)
        table[key] = {"dtype": DTYPES[dtype].code, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    return struct.pack("<Q", len(text)) + text


def write_files(files: CheckpointFiles, contents: dict[str, list[bytes | Bytes]]) -> list[list[str]]:
    """Write each file from its pieces, and return its checksums. The files are not yet durable."""
    chunks = {name: _chunks(pieces) for name, pieces in contents.items()}
    runs = [
        (name, at, each[at : at + _RUN]) for name, each in chunks.items() for at in range(0, len(each), _RUN)
    ]
    checksums = chain.from_iterable(in_parallel(lambda run: _write_run(files, *run), runs, _WRITERS))
    return [[next(checksums) for _ in each] for each in chunks.values()]


def read_file(files: CheckpointFiles, file: File) -> dict[str, NDArray[Any]]:
    """The arrays of `file`, verified."""
    with _chunk_reader(files, file) as read_chunk:
        memories = _allocate([nbytes_of(dtype, shape) for _, dtype, shape, *_ in file.arrays])
        chunks = _chunks([np.empty(file.size - data_bytes(file), np.uint8), *memories])
        readers = min(1 + file.size // _SMALL_FILE, CORES, 8)
        in_parallel(lambda at: read_chunk(at, chunks[at]), range(len(chunks)), readers)
    rows = zip(file.arrays, memories, strict=True)
    return {key: np.ndarray(shape, DTYPES[dtype].carrier, memory) for (key, dtype, shape, *_), memory in rows}


def verify_file(files: CheckpointFiles, file: File) -> None:
    """Check every checksum of `file` in little memory, and that plain safetensors opens it."""

    def verify(at: int) -> None:
        read_chunk(at, [np.empty(min(CHUNK_BYTES, file.size - at * CHUNK_BYTES), np.uint8).data])

    with _chunk_reader(files, file) as read_chunk:
        in_parallel(verify, range(len(file.checksums)))
    try:
        with safetensors.safe_open(f"{files.location}/{file.file}", "numpy") as opened:
            keys = set(opened.keys())
    except (safetensors.SafetensorError, FileNotFoundError) as error:
        raise damaged(files, f"safetensors cannot open {file.file} ({error!s:.200})") from None
    if keys != {array[0] for array in file.arrays}:
        raise damaged(files, f"{file.file} does not hold the arrays that the manifest lists")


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
def _chunk_reader(files: CheckpointFiles, file: File) -> Iterator[Callable[[int, Buffers], None]]:
    """Gives a function that reads the chunk of a given number into buffers, and verifies it."""

    def read_chunk(at: int, chunk: Buffers) -> None:
        if not opened.read_into(at * CHUNK_BYTES, chunk):
            raise damaged(files, f"{file.file} is cut short")
        if _checksum(chunk) != file.checksums[at]:
            raise damaged(files, f"{file.file} does not match its checksum")

    with files.open(file.file) as opened:
        if opened.size != file.size:
            sizes = f"{opened.size:,} bytes, not the {file.size:,} that were written"
            raise damaged(files, f"{file.file} has {sizes}")
        yield read_chunk


def _chunks(pieces: Iterable[bytes | Bytes]) -> list[Buffers]:
    """The same bytes, regrouped into runs of CHUNK_BYTES."""
    chunks: list[Buffers] = []
    room = 0
    for piece in pieces:
        view = memoryview(piece)  # type: ignore[arg-type,unused-ignore]
        while view:
            if not room:
                chunks.append([])
                room = CHUNK_BYTES
            part, view = view[:room], view[room:]
            chunks[-1].append(part)
            room -= len(part)
    return chunks


def _checksum(chunk: Buffers) -> str:
    digest = xxhash.xxh3_128()
    for view in chunk:
        digest.update(view)
    return digest.hexdigest()


def _write_run(files: CheckpointFiles, name: str, first: int, chunks: list[Buffers]) -> list[str]:
    checksums = []

    def hashed_once_written() -> Iterator[Buffers]:
        for chunk in chunks:
            yield chunk
            checksums.append(_checksum(chunk))  # now, while the chunk is still in the cache

    files.write(name, first * CHUNK_BYTES, hashed_once_written())
    return checksums
