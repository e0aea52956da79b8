"""The training thread's side of a run: its loops, and the jobs and saves at their boundaries."""

from ._batching import Batching
from ._boundary import Boundary
from ._caller import frames_from, guards_around, is_harmless
from ._checkpoint_job import CheckpointJob
from ._context import NEVER, RunContext, StepCounters
from ._driver import StepDriver
from ._exact import Unlisted, UnlistedState, rebuilt_names, saved_unlisted
from ._job import WAIT, BackgroundCall, Period, SaveRequest, UserJob
from ._jobs import EPOCH_END
from ._proposal import Place, Request
from ._saver import CHECKPOINT, SNAPSHOT, JobsState, Saver
from ._shutdown import Shutdown
from ._snapshot_interval import Reliability, SnapshotInterval
from ._snapshot_job import SnapshotJob
