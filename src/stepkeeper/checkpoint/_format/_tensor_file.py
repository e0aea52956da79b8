"""Writing and reading safetensors files, with checksums.

The format is a length, a JSON header and the arrays' bytes. It is handled here, not by the safetensors
package, so that bytes go straight between the file and our memory and are hashed on the way.
"""

import itertools
import json
import mmap
import os
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import xxhash
from numpy.typing import NDArray

from stepkeeper._base._parallel import CORES, in_parallel
from stepkeeper._frameworks._dtypes import DTYPES
from stepkeeper.checkpoint._format._manifest import CHUNK_BYTES, File, damaged, data_bytes, open_inside
from stepkeeper.checkpoint._snapshot._arena import Bytes, aligned_bytes, nbytes_of

# transformers wants to find "format". The other key tells our files from a user's.
_METADATA = {"format": "pt", "stepkeeper": "1"}
_HEADER_START = json.dumps({"__metadata__": _METADATA}, separators=(",", ":"))[:-1].encode()

# Writing leaves most cores to training.
_WRITERS = min(max(CORES // 2, 2), 8)
_MAX_VECTORS = 1024
# Chunks written per opening of a file, since closing one flushes it on a network file system.
_RUN = 32
# A file up to this size is read by one thread into one block, which any of its arrays keeps alive.
_SMALL_FILE = 16 << 20


def header_for(arrays: Sequence[Any]) -> bytes:
    table: dict[str, Any] = {"__metadata__": _METADATA}
    end = 0
    for key, dtype, shape, *_ in arrays:
        start, end = end, end + nbytes_of(dtype, shape)
        table[key] = {"dtype": DTYPES[dtype].code, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    return struct.pack("<Q", len(text)) + text


def is_ours(path: Path) -> bool:
    if path.suffix != ".safetensors" or path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(8 + len(_HEADER_START))[8:] == _HEADER_START


def write_files(contents: dict[Path, list[bytes | Bytes]]) -> list[list[str]]:
    """Write each file from its pieces, and return its checksums. The files are not yet durable."""
    chunks = {path: _chunks(pieces) for path, pieces in contents.items()}
    runs = [
        (path, at, each[at : at + _RUN]) for path, each in chunks.items() for at in range(0, len(each), _RUN)
    ]
    checksums = itertools.chain.from_iterable(in_parallel(lambda run: _write_run(*run), runs, _WRITERS))
    return [[next(checksums) for _ in each] for each in chunks.values()]


def read_file(folder: Path, file: File) -> dict[str, NDArray[Any]]:
    """The arrays of `file`, verified."""
    descriptor = _open(folder, file)
    try:
        memories = _allocate([nbytes_of(dtype, shape) for _, dtype, shape, *_ in file.arrays])
        chunks = _chunks([np.empty(file.size - data_bytes(file), np.uint8), *memories])
        readers = min(1 + file.size // _SMALL_FILE, CORES, 8)
        in_parallel(
            lambda at: _read_chunk(folder, file, descriptor, at, chunks[at]), range(len(chunks)), readers
        )
    finally:
        os.close(descriptor)
    return {
        key: np.ndarray(shape, DTYPES[dtype].carrier, memory)
        for (key, dtype, shape, *_), memory in zip(file.arrays, memories, strict=True)
    }


def verify_file(folder: Path, file: File) -> None:
    """Check every checksum of `file` in little memory, and that plain safetensors opens it."""

    def verify(at: int) -> None:
        size = min(CHUNK_BYTES, file.size - at * CHUNK_BYTES)
        _read_chunk(folder, file, descriptor, at, [np.empty(size, np.uint8).data])

    descriptor = _open(folder, file)
    try:
        in_parallel(verify, range(len(file.checksums)))
    finally:
        os.close(descriptor)
    try:
        with safetensors.safe_open(folder / file.file, "numpy") as opened:
            keys = set(opened.keys())
    except (safetensors.SafetensorError, FileNotFoundError) as error:
        raise damaged(folder, f"safetensors cannot open {file.file} ({error!s:.200})") from None
    if keys != {array[0] for array in file.arrays}:
        raise damaged(folder, f"{file.file} does not hold the arrays that the manifest lists")


def _allocate(sizes: list[int]) -> list[Bytes]:
    """Aligned memory of each size. Faulting it in is most of the cost of a read."""
    *starts, total = itertools.accumulate((size + -size % 64 for size in sizes), initial=0)
    if total <= _SMALL_FILE:
        block = aligned_bytes(total)
        return [block[start : start + size] for start, size in zip(starts, sizes, strict=True)]
    # For a large array numpy would ask for huge pages, and waiting for many can take longer than the read.
    return [
        aligned_bytes(size)
        if size < CHUNK_BYTES
        else np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
        for size in sizes
    ]


def _open(folder: Path, file: File) -> int:
    descriptor, size = open_inside(folder, file.file)
    if size != file.size:
        os.close(descriptor)
        raise damaged(folder, f"{file.file} has {size:,} bytes, not the {file.size:,} that were written")
    return descriptor


def _chunks(pieces: Iterable[bytes | Bytes]) -> list[list[memoryview]]:
    """The same bytes, regrouped into runs of CHUNK_BYTES."""
    chunks: list[list[memoryview]] = []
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


def _checksum(chunk: list[memoryview]) -> str:
    digest = xxhash.xxh3_128()
    for view in chunk:
        digest.update(view)
    return digest.hexdigest()


def _write_run(path: Path, first: int, chunks: list[list[memoryview]]) -> list[str]:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        return [_write_chunk(descriptor, at, chunk) for at, chunk in enumerate(chunks, first)]
    finally:
        os.close(descriptor)


def _write_chunk(descriptor: int, at: int, chunk: list[memoryview]) -> str:
    offset = start = at * CHUNK_BYTES
    for view in chunk:
        while view:
            written = os.pwrite(descriptor, view, offset)
            view, offset = view[written:], offset + written
    if offset - start == CHUNK_BYTES and hasattr(os, "posix_fadvise"):
        # On Linux this starts the disk on these pages now, instead of at the sync.
        os.posix_fadvise(descriptor, start, CHUNK_BYTES, os.POSIX_FADV_DONTNEED)
    return _checksum(chunk)


def _read_chunk(folder: Path, file: File, descriptor: int, at: int, chunk: list[memoryview]) -> None:
    offset = at * CHUNK_BYTES
    views = chunk[::-1]
    while views:
        count = os.preadv(descriptor, views[: -_MAX_VECTORS - 1 : -1], offset)
        if not count:
            raise damaged(folder, f"{file.file} is cut short")
        offset += count
        while views and count >= len(views[-1]):
            count -= len(views.pop())
        if count:
            views[-1] = views[-1][count:]
    if _checksum(chunk) != file.checksums[at]:
        raise damaged(folder, f"{file.file} does not match its checksum")
