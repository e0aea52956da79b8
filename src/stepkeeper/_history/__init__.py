"""What a run records of itself: metrics, attempts, the split of its time, and requests."""

from stepkeeper._history._attempts import KILLED, History
from stepkeeper._history._binned_curve import BinnedCurve
from stepkeeper._history._folder import RUN_FORMAT_VERSION, RunFolder, RunFolderError, read_json
from stepkeeper._history._headlines import by_importance
from stepkeeper._history._metrics import MetricsState
from stepkeeper._history._metrics_file import RESERVED, read_rows, spelled
from stepkeeper._history._recorder import MAX_DETAIL, Recorder
from stepkeeper._history._records import (
    DATA,
    EPOCH_END_PART,
    LOST,
    OTHER,
    RANK_ERROR,
    STALLS,
    START_UP,
    TRAINING,
    AttemptRecord,
    Ending,
    RankRecord,
)
from stepkeeper._history._requests import STOP_COMMAND, is_asked_to_stop, leave_request
from stepkeeper._history._spans import DATA_SPAN, OWN_RECORDS, UserSpans
