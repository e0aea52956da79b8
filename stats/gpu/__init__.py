"""Timing and measuring work on CUDA GPUs, without waiting for them or starting CUDA."""

from . import _cuda as cuda
from ._clock import GpuSpan, read_gpu_clocks
from ._usage import GpuLoad, GpuMemory
