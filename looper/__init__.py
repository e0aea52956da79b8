"""One schedule and one tick, driven by a thread or a task."""

from stepkeeper.looper._looper import name_of
from stepkeeper.looper._schedule import Schedule, SlowingSchedule
from stepkeeper.looper._task import LooperTask
from stepkeeper.looper._thread import LooperThread
from stepkeeper.looper._tick import Tick
from stepkeeper.looper._ticker import Ticker

__all__ = ["LooperTask", "LooperThread"]
