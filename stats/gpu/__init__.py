"""Timing and measuring work on CUDA GPUs, without waiting for them or starting CUDA."""

from stepkeeper.stats.gpu import _cuda as cuda
from stepkeeper.stats.gpu._clock import read_gpu_clocks
from stepkeeper.stats.gpu._load import GpuLoad
from stepkeeper.stats.gpu._memory import GpuMemory
from stepkeeper.stats.gpu._span import GpuSpan
