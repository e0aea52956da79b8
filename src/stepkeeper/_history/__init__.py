"""What a run records of itself: metrics, attempts, the split of its time, and requests."""

from ._attempts import KILLED, Crash
from ._binned_curve import BinnedCurve
from ._bucket_folder import BucketRunFolder, run_folder_at
from ._columns import read_columns
from ._deaths import record_death, sync_metrics
from ._folder import RUN_FORMAT_VERSION, RunFolder, RunFolderError
from ._forks import begin_fork, claim_for_fork
from ._ledger import DATA_SPAN, OWN_RECORDS
from ._metrics import MetricsState, by_importance
from ._metrics_file import RESERVED, spelled
from ._overview import Overview
from ._recorder import MAX_DETAIL, Recorder, Trainer
from ._records import RANK_ERROR, AttemptRecord, Ending, Part, RankRecord, TimeSplit
from ._requests import leave_request
from ._segments import read_metrics
from ._sinks import Outcome, Sink, SinkFunction, named_sinks
from ._spans import UserSpans
