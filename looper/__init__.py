"""One schedule and one tick, driven by a thread, a task or a training step."""

from stepkeeper.looper._task import LooperTask
from stepkeeper.looper._thread import LooperThread

__all__ = ["LooperTask", "LooperThread"]
