"""The element types that safetensors knows. Any other is stored as its bytes."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Dtype(NamedTuple):
    code: str  # in safetensors
    proto: str  # in the DataType enum
    carrier: np.dtype[Any]  # the numpy type that holds the same bits


def _dtype(code: str, proto: str, carrier: str) -> Dtype:
    return Dtype(code, f"DT_{proto}", np.dtype(carrier))


DTYPES = {
    "bool": _dtype("BOOL", "BOOL", "bool"),
    **{f"int{bits}": _dtype(f"I{bits}", f"INT{bits}", f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": _dtype(f"U{bits}", f"UINT{bits}", f"uint{bits}") for bits in (8, 16, 32, 64)},
    "float8_e4m3fn": _dtype("F8_E4M3", "FLOAT8_E4M3FN", "uint8"),
    "float8_e5m2": _dtype("F8_E5M2", "FLOAT8_E5M2", "uint8"),
    "bfloat16": _dtype("BF16", "BFLOAT16", "int16"),
    "float16": _dtype("F16", "HALF", "float16"),
    "float32": _dtype("F32", "FLOAT", "float32"),
    "float64": _dtype("F64", "DOUBLE", "float64"),
    "complex64": _dtype("C64", "COMPLEX64", "complex64"),
}


def nbytes_of(dtype: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * DTYPES[dtype].carrier.itemsize


def aligned_bytes(size: int, alignment: int = 64) -> NDArray[np.uint8]:
    """Fresh memory, aligned as torch aligns its own: some kernels round differently otherwise."""
    memory = np.empty(size + alignment, np.uint8)
    start = -memory.__array_interface__["data"][0] % alignment
    return memory[start : start + size]


def aligned_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.ndarray(shape, dtype, aligned_bytes(math.prod(shape) * dtype.itemsize))
