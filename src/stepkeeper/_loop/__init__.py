"""The training thread's side of a run: its loops, and the jobs and saves at their boundaries."""

from stepkeeper._loop._background_call import BackgroundCall
from stepkeeper._loop._boundary import Boundary
from stepkeeper._loop._checkpoint_job import CheckpointJob
from stepkeeper._loop._context import RunContext
from stepkeeper._loop._counters import NEVER, StepCounters
from stepkeeper._loop._driver import StepDriver
from stepkeeper._loop._job import WAIT, Period, UserJob
from stepkeeper._loop._jobs import EPOCH_END
from stepkeeper._loop._place import Place
from stepkeeper._loop._saver import CHECKPOINT, JobsState, SaveCost, Saver
from stepkeeper._loop._shutdown import Shutdown
