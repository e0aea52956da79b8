"""One schedule and one tick, driven by a thread or a task."""

from ._looper import name_of
from ._schedule import Schedule, SlowingSchedule, Tick
from ._task import LooperTask
from ._thread import LooperThread
from ._ticker import Ticker

__all__ = ["LooperTask", "LooperThread"]
